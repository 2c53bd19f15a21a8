"""The environment variables that would change what Slurm does with a batch script.

sbatch ranks its command line above SBATCH_* variables, and those above the script's header. It
also passes the caller's variables on to the job, where srun reads SLURM_* and SRUN_* as options.
"""

from collections.abc import Collection, Iterable, Mapping

# A job array would multiply the chain, and a waiting sbatch would keep a job from working.
NEVER = ("SBATCH_ARRAY_INX", "SBATCH_WAIT")
# For the options that start with a key: the variables that replace or contradict them.
GPU_OPTIONS = (
    *("SBATCH_GRES", "SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_SOCKET"),
    *("SBATCH_GPUS_PER_TASK", "SBATCH_GPU_BIND", "SBATCH_TRES_BIND", "SBATCH_TRES_PER_TASK"),
)
RIVALS = {
    "--job-name=": ("SBATCH_JOB_NAME",),
    "--time=": ("SBATCH_TIMELIMIT",),
    "--account=": ("SBATCH_ACCOUNT",),
    "--partition=": ("SBATCH_PARTITION",),
    "--signal=": ("SBATCH_SIGNAL",),
    "--qos=": ("SBATCH_QOS",),
    "--constraint=": ("SBATCH_CONSTRAINT",),
    "--reservation=": ("SBATCH_RESERVATION",),
    "--exclusive": ("SBATCH_EXCLUSIVE",),
    "--gres=": GPU_OPTIONS,
    "--gpus": GPU_OPTIONS,
    "--cpus-per-": ("SBATCH_CPUS_PER_GPU", "SRUN_CPUS_PER_TASK"),
    **dict.fromkeys(
        ("--mem=", "--mem-per-"),
        ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"),
    ),
}
# These say how to reach Slurm, or how the site is set up. Other SLURM_* variables describe a job.
SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_MPI_TYPE", "SLURM_UMASK")
GPU_VARIABLES = (
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
)
# Default filters, such as SQUEUE_PARTITION, which would hide a chain's jobs.
FILTERS = ("SQUEUE_", "SCANCEL_", "SINFO_")


def rivals_of(options: Iterable[str]) -> list[str]:
    """The variables that must be unset for these options of sbatch and srun to hold."""
    found = (names for option in options for key, names in RIVALS.items() if option.startswith(key))
    return sorted(set(NEVER).union(*found))


def unwanted_variables(environment: Mapping[str, str], rivals: Collection[str]) -> list[str]:
    """Those that the first sbatch must not see: the rivals, and what a job around it has set."""
    kept = (*SITE_VARIABLES, "SLURM_CLUSTERS")
    return sorted(
        name
        for name in environment
        if name in (*rivals, *GPU_VARIABLES) or (name.startswith("SLURM_") and name not in kept)
    )
