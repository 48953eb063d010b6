import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import memarch
from memarch.errors import UsageError
from memarch.files import redoing_work_before
from memarch.model.objectives import StreamObjectives
from memarch.model.settings import BackboneSettings
from memarch.tasks.answering import answer_loss
from memarch.tasks.base import Task
from memarch.tasks.episode import Draw
from memarch.training import search
from memarch.training.checkpoint import load_checkpoint
from memarch.training.generators import random_states, restore_random_states
from memarch.training.settings import SearchSettings
from memarch.training.step import Stepper
from memarch.training.trainer import Training, train
from tests.training import layers
from tests.training.jobs import CPU, SHORT, job, rows, untimed

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1.safetensors"


def trained(plan, checkpoint=None, report=lambda share: None, device=CPU):
    model = plan.build_model(8, {})
    return model, train(model, plan, SHORT, 0.01, device, checkpoint, report)


def interrupt_at(share):
    def report(done):
        if done >= share:
            raise KeyboardInterrupt

    return report


def test_a_step_is_torchs_adamw_with_clipping():
    plan = job(train={"weight_decay": 0.3, "optimizer": "adamw"})
    ours, theirs = plan.build_model(8, {}), plan.build_model(8, {})
    stepper = Stepper(ours, plan.train, CPU, partial(answer_loss, ours))
    groups = [
        {"params": [p for p in theirs.parameters() if p.ndim > 1], "weight_decay": 0.3},
        {"params": [p for p in theirs.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimiser, norms = torch.optim.AdamW(groups, lr=0.01), []
    for step in range(4):
        episode = SHORT.episode(Draw(step), 2, SHORT.hardest_cell())
        stepper(episode, 0.01)
        optimiser.zero_grad()
        answer_loss(theirs, episode).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0))
        optimiser.step()
    assert max(norms) > 1
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_job_is_the_same_twice_and_whatever_else_is_in_its_grid():
    [alone] = rows(steps=10)
    torch.manual_seed(123)
    among = rows(steps=10, grid={"delay": [0, 4], "interference": [0]})
    assert untimed(alone) == untimed(among[1])
    assert rows(steps=10, seed=1)[0]["episodes"] != alone["episodes"]


def test_every_layer_gets_the_same_backbone_and_keeps_its_own_initialisation():
    a, b = (job(name, format="tokens").build_model(8, {}) for name in ("knn", "gated_deltanet"))
    assert torch.equal(a.embedding.table, b.embedding.table)
    assert torch.equal(a.classifier.weight, b.classifier.weight)
    assert all(torch.equal(m.query.weight, m.key.weight) for m in b.memories)


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path):
    plan, path = job(steps=12, train={"checkpoint_seconds": 0}), tmp_path / "model.safetensors"
    expected, whole = trained(plan)
    with pytest.raises(KeyboardInterrupt):
        trained(plan, path, interrupt_at(0.5))
    assert load_checkpoint(path).progress["step"] == 6
    shares = []
    resumed, run = trained(plan, path, shares.append)
    assert min(shares) > 0.5
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert [list(point) for point in run.losses] == [list(point) for point in whole.losses]
    finished, _ = trained(plan, path, interrupt_at(0))
    torch.testing.assert_close(finished.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_a_layer_that_draws_random_numbers_resumes_to_the_same_weights(device, tmp_path):
    class Noisy(memarch.layers.registry.layer_class("linear_attention")):
        def read(self, x, state):
            noise = torch.rand_like(x) + random.gauss(0, 1) + np.random.randn()
            return super().read(x + noise * self.training, state)

    plan, path = job(Noisy, steps=6, train={"checkpoint_seconds": 0}), tmp_path / "model"
    expected, _ = trained(plan, device=torch.device(device))
    with pytest.raises(KeyboardInterrupt):
        trained(plan, path, interrupt_at(0.5), torch.device(device))
    resumed, _ = trained(plan, path, device=torch.device(device))
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict())


def test_a_checkpoint_holds_the_generator_of_its_gpu(monkeypatch):
    gpu, restored = torch.device("cuda", 1), []
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.tensor([device.index]))
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *given: restored.append(given))
    restore_random_states(random_states(gpu), gpu)
    assert restored == [(torch.tensor([1]), gpu)]


def test_a_model_that_does_not_survive_its_checkpoint_is_never_scored(tmp_path):
    plan = job("attention", steps=100, train={"optimizer": "adamw", "batch": 32})
    path = tmp_path / "model.safetensors"
    assert trained(plan, path)[1].accuracy > 0.5
    model = plan.build_model(8, {})
    model.memories[0].capacity = 1  # as a tensor that is redrawn and not saved would
    with pytest.raises(RuntimeError, match="when saved"):
        train(model, plan, SHORT, 0.01, CPU, path)


def test_a_damaged_checkpoint_restarts_and_a_newer_one_is_refused(tmp_path, caplog):
    path = tmp_path / "model.safetensors"
    trained(job(), path)
    path.write_bytes(path.read_bytes()[:-100])
    assert trained(job(), path)[1].step == 3
    assert "damaged" in caplog.text
    safetensors.torch.save_file({"random": torch.zeros(1)}, path, {"format_version": "99"})
    with pytest.raises(UsageError, match="format 99"):
        load_checkpoint(path)


@pytest.mark.parametrize("part", ["weights", "progress"])
def test_a_checksum_notices_changed_bytes(part, tmp_path, caplog):
    path = tmp_path / "model.safetensors"
    expected, _ = trained(job(), path)
    content = path.read_bytes()
    middle = len(content) // 2
    if part == "weights":
        path.write_bytes(content[:middle] + bytes(64) + content[middle + 64 :])
    else:
        path.write_bytes(content.replace(b": 3,", b": 4,", 1))
    again, run = trained(job(), path)
    assert "checksum" in caplog.text and run.step == 3
    torch.testing.assert_close(again.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_forced_run_does_not_resume(tmp_path):
    path, shares = tmp_path / "model.safetensors", []
    trained(job(), path)
    with redoing_work_before(time.time() + 1):
        trained(job(), path, shares.append)
    assert len(shares) == 3


def test_a_format_1_checkpoint_opens_whole_and_resumes(tmp_path):
    plan = job(steps=12, model=BackboneSettings(d_model=4))
    saved = load_checkpoint(FIXTURE)
    assert saved.progress["step"] == 6
    assert len(saved.moments) == len(saved.weights) == len(plan.build_model(8, {}).state_dict())
    _, run = trained(plan, Path(shutil.copy(FIXTURE, tmp_path)))
    assert run.step == 12
    assert run.losses[:6] == saved.progress["losses"]


def test_divergence_is_a_status_and_not_a_zero():
    [row] = rows(layers.Exploding, steps=5)
    assert row["status"] == "diverged"
    assert "accuracy" not in row


def test_a_format_that_the_card_rules_out_is_not_applicable():
    class NeedsTokens(layers.Constant):
        card = memarch.Card(formats=("tokens",))

    [row] = rows(NeedsTokens)
    assert (row["status"], row["reason"]) == ("not_applicable", "the layer needs format=tokens")


@pytest.mark.parametrize(
    ("merits", "rate", "heads", "flagged"),
    [
        ([0.2, 0.9, 0.3, 0.1, 0.1, 0.1], 0.01, None, False),
        ([0.2, 0.3, 0.4, 0.1, 0.5, 0.9], 0.1, 2, True),
        ([0.9, 0.3, None, 0.1, 0.1, 0.1], 0.001, None, True),
        ([1.0, 1.0, 1.0, 1.0, 1.0, 1.0], 0.001, None, False),
    ],
)
def test_the_search_follows_validation_and_flags_the_edge(
    monkeypatch, merits, rate, heads, flagged
):
    runs = (Training(diverged=m is None, validation=[(1, m)]) for m in merits)
    monkeypatch.setattr(search, "train", lambda *_, fresh: next(runs))
    settings = SearchSettings(lr=[0.1, 0.001, 0.01], shapes=True)
    plan = job(budget=2048, search=settings, shapes=[{"heads": 2}, {"heads": 1024}])
    selection = search.select(plan, SHORT, CPU, search.Checkpoints())
    assert [c.fit.size for c in selection.candidates] == [22] * 3 + [16] * 3
    assert (selection.best.rate, selection.best.shape.get("heads")) == (rate, heads)
    assert selection.model.memories[0].key.heads == (heads or 1)
    assert ("lr_at_edge" in selection.flags()) == flagged


def test_a_short_run_is_flagged_as_still_improving():
    assert "still_improving" in rows("linear_attention", steps=70)[0]["flags"]
    assert not Training(validation=[(200, 0.95), (300, 0.96)]).still_improving


def test_a_fixed_training_set_repeats_its_episodes(monkeypatch):
    streams = []
    monkeypatch.setattr(
        Task, "training_loss", lambda _, m, e: streams.append(e.stream) or answer_loss(m, e)
    )
    trained(job(steps=3, train={"examples": 64, "batch": 32}))
    assert torch.equal(streams[0], streams[2])
    assert not torch.equal(streams[0], streams[1])


def test_next_latent_matches_its_definition_and_leaves_the_head_alone():
    torch.manual_seed(0)
    objective = StreamObjectives(6, next_token=0.0, next_latent=2.0)
    outputs, embedded, head = (
        torch.randn(*s).requires_grad_() for s in [(1, 2, 6), (1, 2, 6), (5, 6)]
    )
    [loss] = objective(outputs, embedded, torch.zeros(1, 2, 1, dtype=torch.long), head)
    now, following = F.layer_norm(outputs[0], (6,))
    guess = now + objective.dynamics(torch.cat([embedded[0, 1], now]))
    p, q = (torch.distributions.Categorical(logits=head @ h) for h in (following, guess))
    expected = F.smooth_l1_loss(guess, following) + torch.distributions.kl_divergence(p, q)
    torch.testing.assert_close(loss, 2 * expected)
    loss.backward()
    assert head.grad is None
    assert outputs.grad[0, 0].any() and not outputs.grad[0, 1].any()


def test_next_latent_changes_training_but_not_the_state():
    settings = ({"next_latent": weight, "ramp": False} for weight in (0, 1))
    plain, extra = (rows(steps=20, episodes=64, train=each)[0] for each in settings)
    assert plain["episodes"] != extra["episodes"]
    assert all(plain[key] == extra[key] for key in ("state_bytes", "parameters", "read_flops"))


def test_a_tiny_job_on_triton_matches_torch():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    pytest.importorskip("triton")
    runs = {}
    for backend in ("triton", "torch"):
        plan = job(steps=3, backend=backend, train={"batch": 2})
        model = plan.build_model(16, {}).to(device)
        stepper = Stepper(model, plan.train, device, partial(answer_loss, model))
        cell = SHORT.hardest_cell()
        episodes = [SHORT.episode(Draw(step, device=device), 2, cell) for step in range(3)]
        runs[backend] = torch.stack([stepper(episode, 0.01) for episode in episodes])
    torch.testing.assert_close(runs["triton"], runs["torch"], rtol=1e-4, atol=0)


def test_a_pilot_search_is_shared_by_seeds_and_its_winner_meets_the_default_in_full(
    monkeypatch, tmp_path
):
    trained, train = [], search.train

    def spy(model, plan, task, rate, device, checkpoint, report, fresh):
        if not checkpoint.exists():
            trained.append((plan.seed, plan.train.steps, rate, model.memories[0].key.heads))
        run = train(model, plan, task, rate, device, checkpoint, report, fresh=fresh)
        run.validation = [(1, rate + model.memories[0].key.heads)]
        return run

    monkeypatch.setattr(search, "train", spy)
    settings = SearchSettings(lr=[0.003, 0.01, 0.03], shapes=True, pilot=2)
    for seed in (1, 2):
        plan = job(budget=2048, steps=4, seed=seed, search=settings, shapes=[{"heads": 2}])
        places = search.Checkpoints(tmp_path / str(seed), tmp_path / "pilots")
        search.select(plan, SHORT, CPU, places)
    pilots = [(0, 2, 0.01, 1), (0, 2, 0.01, 2), (0, 2, 0.003, 2), (0, 2, 0.03, 2)]
    assert trained == [*pilots, (1, 4, 0.01, 1), (1, 4, 0.03, 2), (2, 4, 0.01, 1), (2, 4, 0.03, 2)]


@pytest.mark.parametrize(("gain", "chosen"), [(0.001, ({}, 0.01)), (0.1, ({"heads": 2}, 0.03))])
def test_pilots_at_chance_leave_the_default_shape_and_the_middle_rate(monkeypatch, gain, chosen):
    def scored(model, plan, task, rate, *_, fresh):
        lead = model.memories[0].key.heads + 10 * rate
        return Training(validation=[(1, task.chance() + gain * lead)])

    monkeypatch.setattr(search, "train", scored)
    settings = SearchSettings(lr=[0.003, 0.01, 0.03], shapes=True, pilot=2)
    plan = job(budget=2048, search=settings, shapes=[{"heads": 2}])
    best = search.select(plan, SHORT, CPU, search.Checkpoints()).best
    assert (best.shape, best.rate) == chosen


def test_a_shape_that_only_starts_quickly_does_not_replace_the_default(monkeypatch):
    def scored(model, plan, task, rate, *_, fresh):
        early, late = {1: (0.3, 0.63), 2: (0.4, 0.46)}[model.memories[0].key.heads]
        return Training(validation=[(1, early if plan.train.steps == 2 else late)])

    monkeypatch.setattr(search, "train", scored)
    settings = SearchSettings(lr=[0.003, 0.01, 0.03], shapes=True, pilot=2)
    plan = job(budget=2048, steps=4, search=settings, shapes=[{"heads": 2}])
    chosen = search.select(plan, SHORT, CPU, search.Checkpoints())
    assert (chosen.best.shape, chosen.model.memories[0].key.heads) == ({}, 1)


def test_seeds_that_run_at_once_train_each_pilot_once(monkeypatch, tmp_path):
    trained = []

    def slowly(model, plan, task, rate, device, checkpoint, report, fresh):
        if checkpoint and not checkpoint.exists():
            trained.append(rate)
            time.sleep(0.03)
            checkpoint.touch()
        return Training()

    def select(seed):
        plan = job(layers.Padded, seed=seed, search=SearchSettings(lr=[0.01, 0.03], pilot=2))
        return search.select(plan, SHORT, CPU, search.Checkpoints(pilots=tmp_path))

    monkeypatch.setattr(search, "train", slowly)
    with ThreadPoolExecutor() as workers:
        list(workers.map(select, (1, 2)))
    assert trained == [0.01, 0.03]
