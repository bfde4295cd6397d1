import json

import pytest


def test_json_is_all_that_is_printed(cai):
    outcome = cai("benchmark -c tiny --set num_hidden_layers=1 -l 16 -b 3 --devices 2 -a --json")
    result = json.loads(outcome.out)
    assert (result["figures"], result["strategy"]["precision"]) == ("measured", "bf16")
    assert (result["strategy"]["remat"], result["tuning"]) == ("none", None)
    assert result["tokens_per_second"] * result["step_seconds"] == pytest.approx(2 * 3 * 16)
    assert (result["mfu"], result["peak_bytes"], result["skipped_steps"]) == (None, None, 0)


@pytest.mark.h100
def test_virtual_figures_are_labelled_as_compiled(cai):
    outcome = cai("benchmark -c tiny --set num_hidden_layers=1 -l 128 --virtual 2 -p fsdp")
    lines = {line[:17].strip(): line[17:] for line in outcome.out.splitlines()}
    assert (lines["Figures"], lines["Tokens/s"]) == ("compiled, not run", "n/a")
    assert "H100" in lines["Devices"]
    assert "GiB" in lines["Compiled memory"]


def test_compare_gives_every_mode_the_same_batch_or_a_reason(cai):
    tiny = "benchmark -c tiny --set num_hidden_layers=1 -l 16 --steps 1 --compare"
    results = json.loads(cai(f"{tiny} -b 3 --devices 4 --json").out)
    assert "use a multiple of 2" in results.pop("tensor 2d")
    assert "use a multiple of 4" in results.pop("data")
    assert list(results) == ["tensor 1d", "sequence ring", "sequence all_to_all"]
    assert all(each["rows"] == 3 and each["received_bytes"] for each in results.values())
    assert "leave that out" in cai(f"{tiny} --tensor_mode 2d").err
