"""The recipes in cluster/, run inside network namespaces that these tests make."""

import json
import os
import shutil
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml
from daemons import DASK, NO_DASHBOARD, Daemons, wait_until
from job_helpers import (
    CG_STEP,
    build_network_step,
    is_in_progress,
    read_latest_record,
    read_model_arrays,
    run_command,
    write_job,
)

import bochner
from bochner.jobs.spec import read_job

RECIPES = Path(__file__).parents[2] / "cluster"
SECRET = "generated-secret-for-this-test"


def require_programs(*programs, long=False):
    able = hasattr(os, "geteuid") and os.geteuid() == 0 and all(map(shutil.which, ["ip", *programs]))
    is_enabled = not long or os.environ.get("BOCHNER_LONG")
    return pytest.mark.skipif(not (able and is_enabled), reason=f"needs root and {programs}" + ", in long-test" * long)


def run_program(*words, **options):
    return subprocess.run([str(w) for w in words], check=True, capture_output=True, text=True, **options).stdout


@contextmanager
def create_network_namespaces(spokes):
    """Command prefixes for a hub at 10.9.0.1, and for spokes at 10.9.K.2 that it routes between."""
    names = [f"bochner-{uuid.uuid4().hex[:8]}" for _ in range(1 + spokes)]
    with ExitStack() as stack:
        for name in names:
            try:
                run_program("ip", "netns", "add", name)
            except subprocess.CalledProcessError:
                pytest.skip("may not make network namespaces")
            stack.callback(run_program, "ip", "netns", "delete", name)
            run_program("ip", "-n", name, "link", "set", "lo", "up")
        hub = names[0]
        run_program("ip", "-n", hub, "address", "add", "10.9.0.1/32", "dev", "lo")
        run_program("ip", "netns", "exec", hub, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        for k, name in enumerate(names[1:], 1):
            run_program("ip", "-n", hub, "link", "add", f"spoke{k}", "type", "veth", "peer", "uplink", "netns", name)
            for host, link, end in [(hub, f"spoke{k}", 1), (name, "uplink", 2)]:
                run_program("ip", "-n", host, "address", "add", f"10.9.{k}.{end}/24", "dev", link)
                run_program("ip", "-n", host, "link", "set", link, "up")
            run_program("ip", "-n", name, "route", "add", "default", "via", f"10.9.{k}.1")
        yield [["ip", "netns", "exec", name] for name in names]


@pytest.fixture
def certificates(tmp_path):
    run_program(RECIPES / "tls" / "make-certificates.sh", directory := tmp_path / "certificates")
    return directory


def build_tls_flags(directory):
    return [
        "--tls-ca-file",
        directory / "ca.pem",
        "--tls-cert",
        directory / "cert.pem",
        "--tls-key",
        directory / "key.pem",
    ]


UPLOAD_SCRIPT = """
import sys, time, s3fs
for _ in range(200):
    try:
        s3fs.S3FileSystem().mkdirs("data", exist_ok=True)
        s3fs.S3FileSystem().put_file(sys.argv[1], "data/rows.csv")
        break
    except Exception:
        time.sleep(0.3)
"""
DOWNLOAD_SCRIPT = "import sys, s3fs; s3fs.S3FileSystem().get('data', sys.argv[1], recursive=True)"


@require_programs("weed", "openssl")
def test_workers_with_no_shared_directory_over_tls_and_s3(tmp_path, susy_csv, certificates):
    tls, steps = build_tls_flags(certificates), [CG_STEP, build_network_step(epochs=2)]
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": SECRET}], "actions": ["Admin"]}
    (config := tmp_path / "s3.json").write_text(json.dumps({"identities": [identity]}))
    s3 = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
    s3 |= {"AWS_ENDPOINT_URL": "http://10.9.0.1:8333", "NO_PROXY": "10.9.0.1", "no_proxy": "10.9.0.1"}
    (private := tmp_path / "private").mkdir()
    local_job = write_job(private, susy_csv, *steps)
    job = yaml.safe_load(local_job.read_text()) | {"runs": "s3://data/runs", "store": "s3://data/store.zarr"}
    job["ingest"]["source"] = "s3://data/rows.csv"
    job["train"][0]["predict"] = {"source": "s3://data/store.zarr", "out": "s3://data/predictions.csv"}
    (file := private / "remote.yaml").write_text(yaml.safe_dump(job))

    with create_network_namespaces(2) as (hub, *spokes), Daemons(tmp_path / "daemons") as daemons:
        volumes = ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"]
        daemons.start(*hub, "weed", "server", "-ip=10.9.0.1", "-dir=.", *volumes, "-s3", f"-s3.config={config}")
        scheduler = daemons.start(*hub, *DASK, "scheduler", "--host", "tls://10.9.0.1:8786", *tls, *NO_DASHBOARD)
        hiding = ["sh", "-c", f'mount -t tmpfs none {private} && exec "$@"', "sh"]
        for spoke in spokes:
            flags = ["--interface", "uplink", "--nthreads", 1, "--no-nanny", *tls, *NO_DASHBOARD]
            daemons.start(*spoke, *hiding, *DASK, "worker", "tls://10.9.0.1:8786", *flags, env=s3)
        run_program(*hub, sys.executable, "-c", UPLOAD_SCRIPT, susy_csv, env=os.environ | s3)
        wait_until(lambda: daemons.read_output().count("Registered to") == 2)

        # The submitter has no credentials for the object store.
        where, here = ["--scheduler", "tls://10.9.0.1:8786"], {"prefix": hub, "cwd": private}
        here["env"] = {name: value for name, value in (os.environ | s3).items() if "ACCESS_KEY" not in name}
        assert "--tls-ca-file" in run_command("submit", file, *where, check=False, **here)
        assert "cannot see" in run_command("submit", local_job, *where, *tls, check=False, **here)
        job_id = run_command("submit", file, *where, *tls, **here).strip()
        assert run_command("logs", job_id, "--follow", *where, *tls, **here).endswith("Finished\n")
        scheduler.kill()
        status = run_command("status", "--runs", "s3://data/runs", "--json", prefix=hub, env=os.environ | s3)
        assert [(found["id"], found["state"]) for found in status["jobs"]] == [(job_id, "finished")]
        run_program(*hub, sys.executable, "-c", DOWNLOAD_SCRIPT, copy := tmp_path / "copy", env=os.environ | s3)

    for model in bochner.run(local_job)["models"]:
        assert read_model_arrays(copy / "runs" / job_id / Path(model["out"]).name) == read_model_arrays(model["out"])
    assert len((copy / "predictions.csv").read_text().splitlines()) == 20_001
    written = b"".join(path.read_bytes() for path in copy.rglob("*") if path.is_file())
    assert SECRET.encode() not in written + daemons.read_output().encode()
    assert b"PRIVATE KEY" not in written


SLURM_CONF = """
# A requeued job waits for its old credential to expire.
ClusterName=test
SlurmctldHost={host}(10.9.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName={host} NodeAddr=10.9.0.1 CPUs=4 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES
"""


@require_programs("slurmctld", "slurmd", "munged", long=True)
def test_a_slurm_job_checkpoints_and_resumes_when_requeued(tmp_path, susy_csv, monkeypatch):
    directory, file = tmp_path / "slurm", write_job(tmp_path, susy_csv, CG_STEP, step := build_network_step(epochs=300))
    job, host = read_job(file), socket.gethostname().partition(".")[0]
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    monkeypatch.setenv("BOCHNER_DRIVER", str(RECIPES / "slurm" / "driver.py"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    with create_network_namespaces(1) as (hub, _), Daemons(directory) as daemons, ExitStack() as stack:
        (directory / "slurm.conf").write_text(SLURM_CONF.format(host=host, directory=directory))
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # it is never used, but must load
        (directory / "spool").mkdir()
        (key := directory / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        path_flags = [f"--{name}={directory}/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
        daemons.start(*hub, "munged", "--foreground", "--force", f"--key-file={key}", *path_flags)
        wait_until((directory / "munge.socket").exists)
        daemons.start(*hub, "slurmctld", "-D")
        daemons.start(*hub, "slurmd", "-D")
        wait_until(lambda: "idle" in run_program(*hub, "sinfo"), 20)
        stack.callback(wait_until, lambda: not run_program(*hub, "squeue", "--noheader", "--states=running,completing"))
        stack.callback(run_program, *hub, "scancel", "--user=root")
        options = ["--jobs", 2, "--cores", 1, "--memory", "2GB", "--interface", "spoke1"]
        number = run_program(
            *hub, "sbatch", "--parsable", RECIPES / "slurm/job.sbatch", file, *options, cwd=tmp_path
        ).strip()

        for attempt, name in enumerate(["USR1", "TERM"], 1):
            wait_until(
                lambda attempt=attempt: (
                    is_in_progress(record := read_latest_record(job.runs, job.id), "Training")
                    and record["attempt"] == attempt
                )
            )
            run_program(*hub, "scancel", "--batch", f"--signal={name}", number)
            assert bochner.wait(job.id, runs=job.runs)["error"] == "It was told to stop."
            assert list(tmp_path.rglob("training.checkpoint"))
            if name == "TERM":
                wait_until(lambda: "JobState=FAILED" in run_program(*hub, "scontrol", "show", "job", number))
                run_program(*hub, "scontrol", "requeue", number)
        wait_until(lambda: read_latest_record(job.runs, job.id)["state"] == "finished", 300)

    assert sum(" epoch 1," in line for line in bochner.logs(job.id, runs=job.runs)) == 1
    reference = bochner.run(write_job(tmp_path / "calm", susy_csv, step))["models"][0]["out"]
    assert read_model_arrays(tmp_path / "runs" / job.id / "hybrid.model") == read_model_arrays(reference)


def test_container_recipes_publish_no_port():
    compose = yaml.safe_load((RECIPES / "docker/compose.yaml").read_text())
    assert compose["networks"]["cluster"]["internal"]
    assert not any("ports" in service for service in compose["services"].values())
    cluster, policy = yaml.safe_load_all((RECIPES / "kubernetes/cluster.yaml").read_text())
    assert cluster["spec"]["scheduler"]["service"]["type"] == "ClusterIP"
    assert policy["spec"]["podSelector"]["matchLabels"] == {"dask.org/cluster-name": cluster["metadata"]["name"]}
