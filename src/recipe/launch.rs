//! `[launch]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where a run, or each trial of a sweep, is started.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[schemars(extend("x-default-kind" = "local"))]
pub enum Launch {
    /// On this machine.
    #[default]
    Local,
    /// As a Slurm job, and a sweep as a job array. What is not set here is left to the cluster.
    Slurm(Slurm),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Slurm {
    /// The partition, or several separated by commas.
    pub partition: Option<String>,
    /// The account to charge.
    pub account: Option<String>,
    /// The number of nodes for each run.
    #[schemars(range(min = 1, max = 65_536))]
    pub nodes: usize,
    /// The number of GPUs per node.
    #[schemars(range(max = 1024))]
    pub gpus: usize,
    /// The number of ranks (processes) per node. By default one per GPU, or one if there are no GPUs.
    #[schemars(range(min = 1, max = 1024))]
    pub ranks_per_node: Option<usize>,
    /// The number of CPU cores per rank.
    #[schemars(range(min = 1, max = 4096))]
    pub cpus: Option<usize>,
    /// The memory per node, such as `"64G"`.
    pub memory: Option<String>,
    /// The time limit in Slurm's format, such as `"4:00:00"` or `"1-12"`.
    pub time: Option<String>,
    /// How many seconds before its time limit a job saves a checkpoint and requeues itself.
    #[schemars(range(min = 1, max = 65_535))]
    pub save_seconds: u64,
    /// The value of `srun --mpi` when there are several ranks.
    pub mpi: String,
    /// Extra `sbatch` options, each as `"--name=value"` or `"--name"`.
    pub flags: Vec<String>,
}

impl Default for Slurm {
    fn default() -> Self {
        Self {
            partition: None,
            account: None,
            nodes: 1,
            gpus: 0,
            ranks_per_node: None,
            cpus: None,
            memory: None,
            time: None,
            save_seconds: 120,
            mpi: "pmix".into(),
            flags: Vec::new(),
        }
    }
}

impl Slurm {
    pub fn ranks(&self) -> usize {
        self.nodes * self.ranks_per_node.unwrap_or(self.gpus.max(1))
    }
}

impl Launch {
    pub fn slurm(&self) -> Option<&Slurm> {
        if let Self::Slurm(slurm) = self { Some(slurm) } else { None }
    }

    pub(super) fn is_local(&self) -> bool {
        *self == Self::Local
    }
}
