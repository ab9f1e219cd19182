//! Runs and sweeps as Slurm jobs. The ignored tests need a cluster, which `.ci/with-slurm` starts.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::refusals::Refusals;
use crate::support::*;

const LAUNCH: &str = "launch={kind='slurm',time='10:00',cpus=1}";
const SWEEP: &str = "sweep.grid={'optimizer.adamw.lr'=[1e-4,3e-4,1e-3],'optimizer.adamw.weight_decay'=[0,0.1]} \
                     data={kind='prompts',path='prompts.jsonl',max_new_tokens=8,holdout=2} train.checkpoint_every=20";

fn project() -> Project {
    let project = Project::new();
    project.write(
        "prompts.jsonl",
        String::from_iter((1..9).map(|count| format!("{{\"prompt\": \"{}\"}}\n", "go on ".repeat(count)))),
    );
    project
}

fn slurm(command: &str) -> String {
    let output = Command::new("sh").args(["-c", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn eventually(ready: impl Fn() -> bool) {
    let start = Instant::now();
    while !ready() {
        assert!(start.elapsed() < Duration::from_secs(240), "the queue holds:\n{}", slurm("squeue"));
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Of the last submission that an outcome reports.
fn job(outcome: &Outcome) -> String {
    outcome.stderr.rsplit("as job ").next().unwrap().chars().take_while(char::is_ascii_digit).collect()
}

/// A sweep's table, without the timings.
fn table(project: &Project, sweep: &str) -> Value {
    let mut trials = project.json(&format!("{sweep}/sweep.json"))["trials"].take();
    for trial in trials.as_array_mut().unwrap() {
        trial["metrics"].as_object_mut().unwrap().retain(|name, _| !name.starts_with("perf."));
    }
    trials
}

#[test]
fn a_dry_run_prints_scripts_in_which_users_text_is_only_text() {
    let project = project();
    let launch =
        "[launch]\nkind = 'slurm'\naccount = 'a \"b\" $(touch x)\\'\nflags = ['--comment=; touch x #']\n";
    project.write("recipe.toml", format!("{RECIPE}{launch}"));
    let scripts =
        project.attempt("it's$(>x)%j", &format!("--dry-run {SWEEP} sweep.parallel=2")).expect(0, &[]).stdout;
    assert_eq!((scripts.matches("#!/bin/sh").count(), project.path("it's$(>x)%j").exists()), (2, false));
    for line in [
        r#"#SBATCH "--account=a \"b\" $(touch x)\\""#,
        "#SBATCH \"--comment=; touch x #\"",
        "#SBATCH --array=0-5%2",
    ] {
        assert!(scripts.lines().any(|own| own == line), "{line} in {scripts}");
    }
    project.write(
        "it's$(>x)%j/slurm/1/stages.sh",
        scripts.split("\n#!/bin/sh").next().unwrap().replace("exec srun", "printf '%s\\n'"),
    );
    assert!(
        Command::new("sh")
            .arg("it's$(>x)%j/slurm/1/stages.sh")
            .current_dir(project.path(""))
            .status()
            .unwrap()
            .success()
    );
    assert!(
        project.text("it's$(>x)%j/slurm/1/stages.log").ends_with("it's$(>x)%j/slurm/1\nstages\n")
            && !project.path("x").exists()
    );

    let mut refusals = Refusals::default();
    for (setting, phrase) in [
        (r#"launch.partition="a\nb""#, "one line"),
        ("launch.flags=['-p']", "one long option"),
        ("launch.flags=['--array=1-2']", "`--array` is set by runner"),
        ("launch.time='4h'", "not a Slurm time limit"),
        ("launch.time='2:00'", "as soon as it began"),
        ("launch.kind=local", "this recipe runs locally"),
    ] {
        refusals.attempt(&project, &format!("--dry-run {setting}"), &[phrase]);
    }
    refusals.assert_snapshot("launch");
}

#[test]
fn a_machine_without_slurm_says_so() {
    let mut project = project();
    project.variables.push(("PATH", String::new()));
    project.attempt("run", LAUNCH).expect(2, &["cannot run `sbatch`", "launch.kind=local"]);
    project.run("run", "");
}

#[test]
#[ignore = "needs Slurm"]
fn a_sweep_gives_the_local_table_after_a_cancellation_and_a_requeue() {
    let (project, local) = (project(), project());
    let settings = format!("{SWEEP} train.steps=300 sweep.parallel=2");
    local.run("sweep", &settings);
    let submit = |more: &str| project.run("sweep", &format!("{settings} {LAUNCH} {more}"));
    let job = job(&submit("").expect(0, &["submitted 6 runs", "for their stages"]));
    assert!(!submit("").stderr.contains("submitted"));
    let trial =
        |index: usize| format!("sweep/trials/{}", table(&local, "sweep")[index]["id"].as_str().unwrap());
    for (index, command) in [(0, format!("scancel {job}_0")), (5, format!("scancel --signal=USR1 {job}_5"))] {
        eventually(|| project.logged_lines(&trial(index)) > 30);
        slurm(&command);
    }
    eventually(|| slurm(&format!("squeue --noheader --jobs {job}")).is_empty());

    assert!(
        ["goes back to the queue", "resuming from step"]
            .iter()
            .all(|said| project.text("sweep/slurm/1/5.log").contains(said))
    );
    submit("--wait").expect(0, &["cancelled", "submitted 1 run as"]);
    assert_eq!(table(&project, "sweep"), table(&local, "sweep"));
    assert!(!submit("").stderr.contains("submitted") && !project.path("sweep/slurm/3").exists());
}

#[test]
#[ignore = "needs Slurm"]
fn halving_goes_on_round_by_round_and_a_failed_trial_says_why() {
    let project = project();
    let settings = "sweep={grid={'optimizer.adamw.lr'=[1e-4,1e-3,3e-3,1e30]},halving={min_steps=3,factor=2}}";
    project.attempt("local", settings).expect(1, &[]);
    project
        .attempt("cluster", &format!("{settings} {LAUNCH} --wait"))
        .expect(1, &["non-finite", "slurm/1/3.log"]);
    let (local, cluster) = (table(&project, "local"), table(&project, "cluster"));
    assert_eq!(cluster.as_array().unwrap()[..3], local.as_array().unwrap()[..3]);
    project.run("cluster", &format!("{settings} {LAUNCH}")).expect(0, &["submitted 1 run as"]);
    // While the failed trial is tried again, the winner keeps its result.
    let winner = local.as_array().unwrap().iter().position(|trial| trial["status"] == "finished").unwrap();
    assert_eq!(table(&project, "cluster")[winner], local[winner]);
    assert!(project.path("cluster/best.toml").exists());
}

#[test]
#[ignore = "needs Slurm"]
fn a_chain_submits_each_recipe_once_its_parents_have_finished() {
    let (project, local) = (crate::chains::project(), crate::chains::project());
    for file in ["recipe.toml", "draft.toml"] {
        project.write(file, project.text(file) + LAUNCH);
    }
    let first = project.command("draft.toml").expect(0, &["submitted 1 run"]);
    assert!(first.stdout.contains("to start what builds on it") && !project.path("results/tune").exists());
    let draft = project.folder_after("draft.toml --wait");
    assert_eq!(project.log(&draft), local.log(&local.folder_after("draft.toml")));
    assert_eq!(
        project.list(&format!("results/recipe/{}/slurm", project.list("results/recipe")[0])),
        [".lock", "1"]
    );
}

#[test]
#[ignore = "needs Slurm"]
fn a_run_is_submitted_once_and_then_shows_its_summary() {
    let (mut project, ranks) = (project(), if cfg!(feature = "mpi") { 2 } else { 1 });
    project.variables.push(("SBATCH_JOB_NAME", "mine".into()));
    project.run("local", "");
    // As inside an allocation on other cores. With the two limits of memory, `srun` refuses to start.
    let inherited = [
        ("SLURM_CPU_BIND", "quiet,mask_cpu:0xF000"),
        ("SLURM_MEM_PER_CPU", "100"),
        ("SLURM_MEM_PER_NODE", "100"),
    ];
    project.variables.extend(inherited.map(|(name, value)| (name, value.into())));
    let settings = format!(
        "{LAUNCH} launch.ranks_per_node={ranks} train.batch_size={} launch.flags=['--hold','--comment=\"é\"#']",
        4 / ranks
    );
    project
        .attempt("run", &format!("{settings} launch.partition=absent"))
        .expect(1, &["`sbatch` failed", "partition"]);
    let job = job(&project.run("run", &settings));
    assert!(project.run("run", &settings).stdout.contains(&format!("job {job} is pending")));
    assert_eq!(
        slurm(&format!("squeue --noheader --format=%k --jobs {job}; scontrol release {job}")),
        "\"é\"#\n"
    );
    assert!(project.run("run", &format!("{settings} --wait")).stdout.contains("finished after 10 steps"));
    assert_near(&project.series("run", "train.loss"), &project.series("local", "train.loss"), 1e-5);
    assert_eq!(project.json("run/lock.json")["ranks"], ranks);
}
