"""A private Slurm cluster on loopback: two nodes, each with two pretend AMD GPUs."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from command import wait_for

DAEMON_PATH = f"{os.environ['PATH']}:/usr/sbin"


def why_not():
    """Why no cluster can start here, or None."""
    for program in ("munged", "slurmctld", "slurmd", "sbatch"):
        if not shutil.which(program, path=DAEMON_PATH):
            return f"{program} is missing: install slurm-wlm and munge"
    if os.geteuid():
        return "slurmd needs root to run jobs"
    # Slurm can listen only on the host name's address, or else on every interface.
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        return "the host name does not resolve to a loopback address"
    return None


class Cluster:
    def __init__(self, folder):
        self.configuration = folder / "slurm.conf"
        self.nodes = []

    def __call__(self, *command):
        # Without SLURM_CONF, a Slurm command would look for a controller on the network.
        environment = os.environ | {"SLURM_CONF": str(self.configuration)}
        return subprocess.check_output(list(map(str, command)), env=environment, text=True)

    def jobs(self, state=None):
        selection = [f"--states={state}"] if state else []
        return sorted(map(int, self("squeue", "-hpgpu", "--format=%i", *selection).split()))

    @contextmanager
    def on_one_core(self):
        """Tasks inherit their node's affinity, so they are then all near the same GPU."""
        cores = os.sched_getaffinity(0)
        try:
            for node in self.nodes:
                os.sched_setaffinity(node.pid, [min(cores)])
            yield
        finally:
            for node in self.nodes:
                os.sched_setaffinity(node.pid, cores)

    def clear(self):
        def emptied():
            self("scancel", "--quiet", "--partition=gpu,urgent")
            return not self.jobs()

        wait_for(emptied)


def configure(folder, address):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((address, 0))) for _ in range(3)]
        controller, *nodes = (listener.getsockname()[1] for listener in listeners)
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}({address})",
        "SlurmctldPort": controller,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": getpass.getuser(),
        # A requeued job waits for its credential to expire.
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "MailProg": "/bin/true",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",
        "KillWait": 10,
        "GresTypes": "gpu",
    }
    for name, port in zip(("n1", "n2"), nodes, strict=True):
        (folder / name).mkdir()
        node = f"NodeAddr={address} Port={port} CPUs=8 RealMemory=16384 Gres=gpu:2"
        settings[f"NodeName={name} State"] = f"UNKNOWN {node}"
    settings["PartitionName=gpu Nodes"] = "n1,n2 Default=YES PriorityTier=1"
    settings["PartitionName=urgent Nodes"] = "n1,n2 PriorityTier=2"
    (folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    (folder / "state").mkdir()
    # A GPU has to be a character device.
    (folder / "gpu0").symlink_to("/dev/null")
    (folder / "gpu1").symlink_to("/dev/zero")
    # Each is near every other core.
    gpus = (f"File={folder}/gpu0 Cores=0,2,4,6", f"File={folder}/gpu1 Cores=1,3,5,7")
    (folder / "gres.conf").write_text("".join(f"Name=gpu {g} Flags=amd_gpu_env\n" for g in gpus))
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))


@contextmanager
def running_cluster():
    address = socket.gethostbyname(socket.gethostname())
    # Not under pytest's folder: munged wants a short path that everyone may search.
    with tempfile.TemporaryDirectory(dir="/tmp") as name, ExitStack() as stack:
        folder = Path(name)
        folder.chmod(0o755)
        configure(folder, address)
        cluster = Cluster(folder)

        def start(*command):
            environment = {"PATH": DAEMON_PATH, "SLURM_CONF": str(cluster.configuration)}
            daemon = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(daemon.terminate)
            return daemon

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge = start(
            "munged", "-F", f"--socket={folder}/munge.socket", f"--origin={address}", *files
        )
        wait_for((folder / "munge.socket").exists, munge)
        controller = start("slurmctld", "-D", "-c")
        for node in ("n1", "n2"):
            cluster.nodes.append(start("slurmd", "-D", "-c", "-N", node))
        wait_for(
            lambda: cluster("sinfo", "-hN", "-pgpu", "-o%t").split() == ["idle"] * 2, controller
        )
        stack.callback(cluster.clear)
        yield cluster
