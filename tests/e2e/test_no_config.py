"""Jobs that are started without --config."""

import json

import dsparam
import paper
import torch


def test_dsrun_takes_its_settings_from_set_and_paths_from_the_current_directory(make_job):
    job = make_job({})
    _, lengths = paper.uneven_data(job.home)
    config = paper.config(dsparam={"data": {"train": "uneven.txt"}})
    settings = [f"--set={key}={json.dumps(value)}" for key, value in config.items()]
    job.start("dsrun", "--job-dir=job", "--device=cpu", *settings, cwd=job.home).exits(0)
    assert len(job.steps) == 20
    paper.check(job, lengths)


def test_the_first_worker_gives_the_rest_and_only_a_size_that_nobody_gives_is_a_warning(make_job):
    for offer, sizes in (({"train_batch_size": 6}, [6, 6]), ({}, [4, 4, 4])):
        job, model = make_job({}), torch.nn.Linear(2, 1)
        daemon = job.start("dsparamd", "--job-dir", job.dir, "--device=cpu")
        daemon.says("listening on")
        assert "warning" not in daemon.log
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        engine = dsparam.initialize(model, optimizer, job_dir=job.dir, micro_batch=4, offer=offer)
        for indices in engine.batches(12):
            engine.backward(engine(torch.ones(len(indices), 2)).mean(), weight=len(indices))
            engine.step()
        assert ("no batch size is given" in daemon.exits(0).log) == (not offer)
        assert [step["samples"] for step in job.steps] == sizes
