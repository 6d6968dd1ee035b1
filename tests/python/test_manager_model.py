"""Random saves, kills, rollbacks, damage, NaNs, restarts and a second job, against a model of a run's folder."""

import dataclasses
import math
import os
import random

import pytest

import optstate
import optstate.torch as ost
from support.runs import KILLS, cut_short, manage, marked, save_and_die, statuses, steps_in
from support.training import flip_a_bit

SEEDS = 300 if os.environ.get("OPTSTATE_TEST_FULL") else 5
pytestmark = pytest.mark.filterwarnings("ignore::optstate.CheckpointWarning")


@dataclasses.dataclass(eq=False)
class Save:
    step: int
    parent: "Save | None"
    mark: int
    loss: float
    finite: bool
    harm: str = ""  # only a full read finds "flipped"


class Model:
    """Each save points at the one that it continues."""

    def __init__(self, keep, keep_every, best):
        self.keep, self.keep_every, self.best = keep, keep_every, best
        self.folder, self.head, self.saves_begun = {}, None, 0

    def line(self):
        chain = [self.head]
        while chain[-1]:
            chain.append(chain[-1].parent)
        return [save for save in chain[:-1] if self.folder.get(save.step) is save]

    def to_resume(self):
        return next((save for save in self.line() if save.finite and not save.harm), None)

    def refuses(self, job, step):
        return job.seen != self.saves_begun or (not job.base and step <= max(self.folder, default=-1))

    def commit(self, save):
        while save.parent and save.parent.step >= save.step:
            save.parent = save.parent.parent
        self.folder[save.step] = self.head = save

    def prune(self):
        whole = [save for save in self.line() if save.harm in ("", "flipped")]
        healthy = [save for save in whole if save.finite]
        if self.keep and len(whole) >= self.keep:
            protected = healthy[:1] + sorted(healthy, key=lambda save: save.loss)[: self.best]
            for save in self.line():
                is_milestone = self.keep_every and save.step % self.keep_every == 0
                if save.step < whole[self.keep - 1].step and save not in protected and not is_milestone:
                    del self.folder[save.step]


class Job:
    def __init__(self, folder, model, dice):
        best = ("loss", model.best) if model.best else None
        self.manager = manage(folder, keep=model.keep, keep_every=model.keep_every, keep_best=best)
        self.model, self.dice, self.state, self.base, self.seen = model, dice, marked(), None, None

    def loaded(self, save):
        assert self.state["mark"] == save.mark
        self.base, self.seen = save, self.model.saves_begun

    def resume(self):
        if expected := self.model.to_resume():
            assert self.manager.resume(self.state) == expected.step
            self.loaded(expected)
        elif self.model.folder:
            with pytest.raises(optstate.CorruptError):
                self.manager.resume(marked())
        else:
            assert self.manager.resume(self.state) == 0
            self.seen = self.model.saves_begun

    def roll_back(self):
        if intact := [save for save in self.model.folder.values() if not save.harm]:
            save = self.dice.choice(intact)
            if self.dice.random() < 0.5:
                assert self.manager.resume(self.state, step=save.step) == save.step
                self.loaded(save)
            else:  # ost.load speaks to the process, which the two jobs share here, so the save follows at once
                ost.load(self.state, self.manager.path(save.step))
                self.loaded(save)
                self.save()

    def save(self, kill=None):
        model, dice = self.model, self.dice
        step = max(1, (self.base.step if self.base else dice.randrange(30)) + dice.choice([1, 1, 1, 2, 2, 5, 0, -2]))
        save = Save(step, self.base, dice.getrandbits(40), dice.random(), dice.random() > 0.2)
        self.state["mark"] = save.mark
        self.state["model"].weight.data.fill_(1.0 if save.finite else math.nan)
        self.seen = model.saves_begun if self.seen is None else self.seen
        if model.refuses(self, step):
            with pytest.raises(optstate.ArgumentError, match=r"another job|loaded nothing"):
                self.manager.save(self.state, step)
            return
        self.seen = model.saves_begun = model.saves_begun + 1
        if kill:
            save_and_die(kill, self.manager, self.state, step, metrics={"loss": save.loss})
        else:
            self.manager.save(self.state, step, metrics={"loss": save.loss}).result()
        if kill in (None, "after the commit"):
            model.commit(save)
            self.base = save
        if not kill:
            model.prune()

    def harm(self):
        if intact := [save for save in self.model.folder.values() if not save.harm]:
            save = self.dice.choice([*intact, *self.model.line()[:1]])
            if not save.harm:
                path = self.manager.path(save.step)
                only_one_shard = len(list(path.glob("*.safetensors"))) == 1
                save.harm = "flipped" if self.dice.random() < 0.4 and only_one_shard else "cut"
                (flip_a_bit if save.harm == "flipped" else cut_short)(path)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_manager_does_what_the_model_does(tmp_path, seed):
    dice = random.Random(seed)
    model = Model(dice.choice([None, 1, 1, 2, 2, 3]), dice.choice([None, None, 7]), dice.choice([0, 1, 2]))
    jobs = [Job(tmp_path, model, dice) for _ in range(2)]
    for _ in range(70):
        who = int(dice.random() < 0.12)
        event = dice.choices(["save", "resume", "roll_back", "harm", "kill", "restart"], [12, 2, 2, 2, 1, 1])[0]
        if event == "kill":
            jobs[who].save(dice.choice(KILLS))
        if event in ("kill", "restart"):
            jobs[who] = Job(tmp_path, model, dice)
            event = dice.choice(["resume", "resume", "resume", "save"])
        getattr(jobs[who], event)()
        assert steps_in(tmp_path) == sorted(model.folder)
        Job(tmp_path, model, dice).resume()

    finished = {step: status for step, status in statuses(tmp_path, "--verify").items() if status != "unfinished"}
    assert finished == {
        step: "damaged" if save.harm else "whole" if save in model.line() else "abandoned"
        for step, save in model.folder.items()
    }
