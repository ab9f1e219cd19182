//! No run is trained twice.

use crate::support::*;

const GRID: &str = "[sweep.grid]\n'optimizer.adamw.lr' = [1e-3, 1e-2]";

/// A copy has the same timings, and a run that trained again has not.
fn is_copy(project: &Project, a: &str, b: &str) -> bool {
    project.text(&format!("{a}/metrics.jsonl")) == project.text(&format!("{b}/metrics.jsonl"))
}

#[test]
fn a_new_axis_keeps_the_trials_and_the_sweeps_do_not_need_each_other() {
    let project = Project::scratch(GRID);
    let alone = project.folder_after("recipe.toml --set sweep=false");
    assert_eq!(project.plan("")["estimate"]["steps"], 4);
    let first = project.folder_after("recipe.toml");
    let wider = "sweep.grid.'train.batch_size'=[8,4]";
    assert_eq!(project.plan(wider)["estimate"]["steps"], 8);
    let second = project.folder_after(&format!("recipe.toml --set {wider}"));
    let ids = project.list(&format!("{first}/trials"));
    assert!(
        first != second
            && ids.iter().all(|id| is_copy(
                &project,
                &format!("{first}/trials/{id}"),
                &format!("{second}/trials/{id}")
            ))
    );

    let trial = format!("{second}/trials/{}", alone.rsplit('/').next().unwrap());
    project.assert_same_run(&alone, &trial);
    project.remove(&first);
    project.remove(&alone);
    assert_eq!(project.plan(wider)["estimate"]["steps"], 0);
    project.command(&format!("export {trial} --out exported")).expect(0, &[]);
    let again = project.folder_after(&format!("reproduce {trial}"));
    assert!(!is_copy(&project, &again, &trial));
    project.assert_same_run(&again, &trial);
}

#[test]
fn a_record_or_a_changed_model_is_not_reused() {
    let project = Project::scratch("");
    project.run("results/first", "");
    for file in ["recipe.toml", "lock.json", "summary.json", "metrics.jsonl"] {
        copy(&project.path("results/first").join(file), &project.path("results/reference").join(file));
    }
    project.remove("results/first/checkpoints");
    project.run("copy", "name=renamed").expect(0, &["reusing results/first"]);
    assert_eq!(project.json("copy/summary.json")["name"], "renamed");
    project.halve("results/first/model/model.safetensors");
    assert!(!project.run("second", "").stderr.contains("reusing"));
    project.remove("results/first");
    assert!(!project.run("third", "export.model=false").stderr.contains("reusing"));
}

#[test]
fn a_run_without_its_model_has_the_same_metrics_and_writes_it_when_asked() {
    let project = Project::new();
    project.run("whole", "data.holdout=4");
    project.run("results/bare", "data.holdout=4 export.model=false");
    assert!(
        !project.path("results/bare/model").exists() && project.log("whole") == project.log("results/bare")
    );
    project.attempt("child", "target.source=results/bare").expect(2, &["export.model=true"]);
    for out in ["copy", "results/bare"] {
        project.run(out, "data.holdout=4").expect(0, &["resuming from step 10"]);
        project.assert_same_run("whole", out);
    }
}

#[test]
fn halving_ranks_the_same_whatever_has_finished_elsewhere() {
    let project = Project::scratch(
        "[sweep.grid]\n'optimizer.adamw.lr' = [1e-3, 1e-2, 1e-1]\n[sweep.halving]\nmin_steps = 1",
    );
    let table = |out: &str| {
        project.run(out, "");
        let rows = crate::sweeps::rows(&project, out);
        Vec::from_iter(rows.iter().map(|row| {
            ["trial", "status", "steps", "train.loss_smoothed"].map(|name| row.get(name).cloned())
        }))
    };
    project.edit("recipe.toml", "'rows.jsonl'", "'rows.jsonl', holdout = 4");
    let fresh = table("fresh");
    project.command("recipe.toml --unset sweep.halving").expect(0, &[]);
    assert_eq!(table("reused"), fresh);
    assert!(project.text("reused/report.html").contains("at step 1"));
}
