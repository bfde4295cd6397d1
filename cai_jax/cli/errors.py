"""Which errors are the user's to act on, and their one line."""

from cai_jax.errors import CaiError

_EXTRA_OF = {
    "typer": "cli",
    "huggingface_hub": "hub",
    "safetensors": "hub",
    "tokenizers": "data",
    "grain": "data",
    "pyarrow": "data",
    "rich": "logging",
    "tensorboardX": "logging",
}


def explain(error: Exception) -> str | None:
    """None for anything else: that is a bug, and its traceback helps to fix it."""
    if isinstance(error, CaiError):
        return str(error)
    if hasattr(error, "format_message"):  # Typer's errors, whose base class it does not export
        return f"{error.format_message()} (see --help)"
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        extra = _EXTRA_OF.get(package)
        return extra and f"This needs {package}: pip install 'cai-jax[{extra}]'."
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else str(error)
    if isinstance(error, MemoryError):
        return "The host ran out of memory; use a smaller model or batch."
    if isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error):
        detail = str(error).partition("RESOURCE_EXHAUSTED:")[2].strip().partition("\n")[0]
        return (
            f"The devices ran out of memory ({detail.rstrip('.')}). Lower -b or -l, or use "
            "--microbatches, -g, -p fsdp, --tp, --pp or --offload auto."
        )
    return None
