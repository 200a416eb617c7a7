"""Two managers in one run: the one that has been taken over from is refused, and harms nothing."""

import pytest

import shardfmt as sf
from tests.manager.faults import killed, meanwhile
from tests.manager.runs import committed, files, heard, resumed, save_all, state_at
from tests.ranks import outcome, run_ranks


def restarted(root, **options):
    manager = sf.CheckpointManager(root, **options)
    manager.restore_or_initialize(state_at(-1))
    return manager


def statuses(root):
    return [(entry.step, entry.status) for entry in sf.CheckpointManager(root).list()]


@pytest.fixture
def old_job(root):
    manager = sf.CheckpointManager(root)
    save_all(manager, 100)
    return manager


@pytest.mark.parametrize("step", [110, 200, 900])
@pytest.mark.parametrize("method", ["save", "finish"])
def test_a_stale_save_is_refused_and_writes_nothing(root, old_job, step, method):
    job = restarted(root)
    save_all(job, 200)
    stored = files(root)
    with pytest.raises(sf.ExistsError, match="another writer has committed step 200"):
        getattr(old_job, method)(step, state_at(step), tags="mine")
    assert files(root) == stored
    save_all(job, 300)


def test_a_stale_save_in_the_background_is_refused(root):
    old_job = sf.CheckpointManager(root, asynchronous=True)
    old_job.save(100, state_at(100)).result()
    save_all(restarted(root), 200)
    with pytest.raises(sf.ExistsError):
        old_job.save(110, state_at(110)).result()
    assert resumed(root) == (200, 200)


@pytest.mark.parametrize("steps", [(), (100,)])
def test_of_two_jobs_that_start_together_the_first_to_commit_has_the_run(root, steps):
    save_all(sf.CheckpointManager(root), *steps)
    first, second = restarted(root), restarted(root)
    save_all(second, 200)
    with pytest.raises(sf.ExistsError):
        save_all(first, 300)
    save_all(second, 400)


@pytest.mark.parametrize("has_saved", [True, False])
@pytest.mark.parametrize("step", [110, 200, 900])
@pytest.mark.parametrize(
    ("method", "part"),
    [("publish", "lease"), ("publish", "tags/"), ("write", "data-"), ("publish", "manifest")],
)
def test_a_save_that_stalls_during_a_takeover_is_refused(root, old_job, method, part, step, has_saved):
    stale = old_job if has_saved else restarted(root)
    jobs = []

    def take_over():
        jobs.append(restarted(root))
        jobs[0].save(200, state_at(200), tags="mine")

    with meanwhile(take_over, method, part), pytest.raises(sf.ExistsError):
        stale.save(step, state_at(step + 1), tags="mine")
    assert (resumed(root), jobs[0].tags()) == ((200, 200), {"mine": 200})
    save_all(jobs[0], 1000)
    assert statuses(root) == [(100, "committed"), (200, "committed"), (1000, "committed")]


def test_two_jobs_that_found_a_run_together_do_not_both_save(root):
    with (
        meanwhile(lambda: save_all(sf.CheckpointManager(root), 7), "publish", "shardfmt-run.json"),
        pytest.raises(sf.ExistsError),
    ):
        save_all(sf.CheckpointManager(root), 5)
    save_all(restarted(root, keep_last=1), 8)
    assert committed(root) == ["step-8"]


def test_the_last_save_of_a_preempted_job_does_not_stop_its_successor(root, old_job):
    job = restarted(root)
    save_all(old_job, 110)
    with pytest.raises(sf.ExistsError):
        save_all(job, 105)  # that would set aside what it has not seen
    save_all(job, 200)
    with pytest.raises(sf.ExistsError):
        save_all(old_job, 120)
    assert job.steps() == [100, 110, 200]


def test_a_job_that_dies_before_its_first_commit_takes_nothing_over(root, old_job):
    killed(lambda: save_all(restarted(root), 200), "publish", "manifest")
    save_all(old_job, 200)
    assert len(list(root.glob("step-200/data-*"))) == 1
    assert statuses(root) == [(100, "committed"), (200, "committed")]
    save_all(old_job, 300)
    assert not files(root / "unfinished")


def test_a_restore_takes_the_run_back(root, old_job):
    job = restarted(root)
    save_all(job, 200)
    old_job.restore(state_at(-1), 100)
    with pytest.warns(sf.CheckpointWarning, match="set aside.*step-200"):
        save_all(old_job, 110)
    assert resumed(root) == (110, 110)
    with pytest.raises(sf.ExistsError):
        save_all(job, 300)


def test_neither_a_failed_restore_nor_a_rollback_in_memory_takes_the_run_back(root, old_job):
    old_job.snapshot(105, state_at(105))
    save_all(restarted(root), 200)
    with pytest.raises(sf.MismatchError):
        old_job.restore({"unknown": 1})
    assert old_job.rollback(state_at(-1)) == 105
    with pytest.raises(sf.ExistsError):
        save_all(old_job, 110)


def test_a_new_job_may_start_over_in_an_old_folder(root, old_job):
    job = sf.CheckpointManager(root)
    save_all(old_job, 200)
    with heard():
        save_all(job, 1, 2)
    assert job.steps() == [1, 2]


def _stale_ranks(rank, root, node_local):
    def manager():
        return sf.CheckpointManager(root / str(rank * node_local), node_local=node_local)

    old_job, job = manager(), manager()
    save_all(old_job, 100, rank=rank, size=2)
    save_all(job, 200, rank=rank, size=2)
    error = outcome(save_all, old_job, 110, rank=rank, size=2)
    save_all(job, 300, rank=rank, size=2)
    return type(error), job.steps()


@pytest.mark.parametrize("node_local", [False, True])
def test_every_rank_of_a_stale_job_is_refused(root, node_local):
    assert run_ranks(2, _stale_ranks, root, node_local) == [(sf.ExistsError, [100, 200, 300])] * 2
