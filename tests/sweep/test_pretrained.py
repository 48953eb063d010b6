import re
import subprocess
import sys

import pytest

import memarch
from memarch.sweep.job import JobSpec
from memarch.text.models import ModelSettings
from tests.sweep.conftest import record_times
from tests.text import tiny
from tests.text.genmem.making import save_model

pytest.importorskip("kvpress")
SMALL = ["seed=0", "delay=[0,2]", "interference=[0]", "score.episodes=2", "task.queries=2"]
ONE_JOB = ["hydra.mode=RUN", "policy=streaming_llm", "budget=5000"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_llama(tmp_path_factory.mktemp("models") / "llama", context=1024)


@pytest.fixture
def pretrained(run, llama, monkeypatch):
    monkeypatch.setattr("tests.sweep.conftest.TINY", [])

    def call(*arguments):
        settings = {a.partition("=")[0]: a for a in [f"model.name={llama}", *SMALL, *arguments]}
        return run("+experiment=pretrained", *settings.values())

    return call


@pytest.fixture
def reads(monkeypatch):
    """The contexts that the model has read. Set `stop` to press Ctrl-C at that one."""
    from memarch.text.curves.caches import Reader

    class Log(list):
        stop = None

    log, read = Log(), Reader.read

    def logged(self, tokens):
        if len(tokens) > 100:
            if len(log) == log.stop:
                raise KeyboardInterrupt
            log.append(tokens)
        return read(self, tokens)

    monkeypatch.setattr(Reader, "read", logged)
    return log


def test_the_preset_reads_each_context_once_and_a_rerun_reads_none(pretrained, reads, monkeypatch):
    from memarch.text.local import LocalModel

    loads, load = [], LocalModel.network.func
    monkeypatch.setattr(LocalModel.network, "func", lambda self: loads.append(1) or load(self))
    assert pretrained().code == 0
    table = memarch.load_results("results")
    assert table.layer.value_counts().to_dict() == {
        "keydiff": 6,
        "streaming_llm": 6,
        "full_cache": 2,
    }
    assert set(table.status) == {"ok"} and set(table.queries) == {4}
    assert table.state_bytes.max() == 256 * max(map(len, reads))
    before = record_times("results")
    assert "7 of 7 jobs are already done" in pretrained().err
    assert (len(reads), record_times("results")) == (4, before)
    assert pretrained("force=true").code == 0
    assert len(reads) == 8 and len(loads) == 2


def test_a_cache_is_cut_to_its_budget_or_is_infeasible(pretrained, caplog):
    assert pretrained("budget=5000", "+press.snapkv.window_size=4").code == 0
    assert "press.snapkv has no effect" in caplog.text
    table = memarch.load_results("results").set_index("layer")
    assert set(table.state_bytes[["keydiff", "streaming_llm"]]) == {19 * 256}
    assert set(table.status["full_cache"]) == {"infeasible"}
    assert table.accuracy["full_cache"].isna().all()


def test_an_interrupted_run_resumes_and_ends_with_the_same_rows(pretrained, reads):
    reads.stop = 3
    assert pretrained(*ONE_JOB).code == 130
    reads.stop = None
    assert pretrained(*ONE_JOB).code == 0
    assert len(reads) == len(set(map(tuple, reads))) == 4
    assert pretrained(*ONE_JOB, "out=whole").code == 0
    assert memarch.load_results("results").equals(memarch.load_results("whole"))


def test_a_recurrent_cache_has_the_same_bytes_at_any_delay(pretrained, tmp_path):
    mamba = tiny.save_mamba(tmp_path / "mamba")
    assert pretrained(f"model.name={mamba}", "score.episodes=1", "task.queries=1").code == 0
    table = memarch.load_results("results")
    assert table[table.layer == "full_cache"].state_bytes.tolist() == [4 * 2 * 32 * (8 + 4)] * 2
    assert set(table[table.layer != "full_cache"].status) == {"not_applicable"}


@pytest.mark.slow
def test_each_setting_gets_its_own_variant_and_a_failure_is_recorded(pretrained):
    options = ["+press.snapkv.window_size=4", "+press.snapkv.kernel_size=2,3"]
    result = pretrained("policy=snapkv", "budget=5000", "model.chat=true", *options)
    assert result.code == 1 and "1 of 2 jobs went wrong" in result.err
    table = memarch.load_results("results")
    variant = "model.chat=true model.name=.* press.snapkv.kernel_size=3 .*task.queries=2"
    assert table.variant.str.fullmatch(variant).tolist() == (table.status == "ok").tolist()
    assert set(table.protocol) == {"task.queries=2"}


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("delay=[0,64]", "beyond the 1,024-token context"),
        ("delay=-1", "delay must be at least 0"),
        ("interference=1000", "look-alikes"),
        ("task.corrections=2", "task.corrections must be at most 1"),
        ("policy=snapkw", "did you mean 'snapkv'?"),
        ("+press.streaming_llm.n_sinks=2", "did you mean 'press.streaming_llm.n_sink'?"),
        ("+press.n_sink=2", "+press.snapkv.window_size=16"),
        ("model.nmae=x", "did you mean 'model.name'?"),
        ("model.endpoint=x", "model.endpoint does not apply"),
        ("train.steps=3", "train.steps does not apply"),
        ("layer=attention", "layer does not apply"),
    ],
)
def test_bad_input_is_refused_before_anything_is_read(pretrained, reads, argument, cause):
    result = pretrained(*ONE_JOB, argument)
    assert result.code == 2 and cause in result.err
    assert not reads


def test_a_job_for_a_cluster_is_planned_and_checked_without_its_gpu(llama, tmp_path):
    values = {"model": {"name": str(llama)}, "device": "cuda:7", "out": tmp_path, "delay": 0}
    job = JobSpec.of("pretrained", values).open()
    job.meet([job])
    assert job.outline([])[0].columns["device"] == "cuda" and job.check(runs_here=False) == []
    with pytest.raises(ValueError, match="cuda:7"):
        job.check(runs_here=True)


def test_a_record_names_the_device_that_auto_stands_for(llama, tmp_path):
    job = JobSpec.of("pretrained", {"model": {"name": str(llama)}, "out": tmp_path}).open()
    ids = []
    for job.auto_device in ("cpu", "cuda"):
        (record,) = job.outline([])
        assert record.columns["device"] == job.auto_device
        ids.append(record.config_id)
    assert ids[0] != ids[1]


@pytest.mark.slow
def test_a_worker_is_not_replaced_for_having_loaded_a_model(llama, tmp_path):
    arguments = ["+experiment=pretrained", f"model.name={llama}", *SMALL]
    command = [sys.executable, "-m", "memarch", "run", *arguments]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0 and "worker stopped" not in ran.stderr


def test_a_model_whose_cache_cannot_be_measured_stops_the_sweep(pretrained, tmp_path):
    result = pretrained(f"model.name={save_model(tmp_path / 't5', 't5')}")
    assert result.code == 2 and not record_times("results")


@pytest.mark.slow
def test_a_run_sends_wandb_each_job_once(pretrained):
    # The job is sent as it ends, and the summary after it.
    assert re.search("2 runs in .* 1 of them added", pretrained(*ONE_JOB, "wandb.mode=offline").out)
    assert "0 of them added now" in pretrained(*ONE_JOB, "wandb.mode=offline").out


@pytest.mark.slow
def test_a_released_model_recalls_a_fact_until_it_is_evicted(pretrained):
    """Downloads the default model."""
    name = f"model.name={ModelSettings.name}"
    assert pretrained(name, "task.facts=1", "delay=[16]", "score.episodes=4").code == 0
    table = memarch.load_results("results")
    recall = table.set_index(["layer", table.budget_bytes.fillna(0) // 2**20]).accuracy
    assert recall["full_cache", 0] == recall["streaming_llm", 8] == 1
    assert recall["streaming_llm", 2] == 0
    assert table.state_bytes.min() == 45 * (30 * 2 * 3 * 64 * 4)
