//! The command line reads what people type, and says what is so.

use serde_json::json;

use crate::support::*;

#[test]
fn a_value_is_read_as_its_keys_type_asks() {
    let project = Project::new();
    copy(&project.path("samples.jsonl"), &project.path("2024-01-05/a.jsonl"));
    copy(&project.path("samples.jsonl"), &project.path("7/a.jsonl"));
    let recipe = project
        .plan("optimizer.adamw.lr=.001 seed=007 train.recompute=True train.clip_norm=2. name=1.5")["recipe"]
        .take();
    let found = ["/optimizer/adamw/lr", "/seed", "/train/recompute", "/train/clip_norm", "/name"]
        .map(|key| recipe.pointer(key));
    assert_eq!(json!(found), json!([0.001, 7, true, 2.0, "1.5"]));
    for folder in ["2024-01-05", "7"] {
        assert!(
            project.plan(&format!("data.path={folder}"))["recipe"]["data"]["path"]
                .as_str()
                .unwrap()
                .ends_with(folder)
        );
    }
}

#[test]
fn wrong_commands_and_folders_are_errors() {
    let project = Project::new();
    project.command("pla recipe.toml").expect(2, &["did you mean `plan`?"]);
    project.command("list nosuch").expect(2, &["nosuch is not a folder"]);
    assert!(project.command("list").expect(0, &[]).stdout.contains("holds no run"));
}

#[test]
fn a_killed_sweep_is_listed_as_killed() {
    let project = Project::scratch("sweep.grid.seed = [1, 2]");
    let mut child = project.start("results/sweep", "train.steps=1000000");
    let table = || std::fs::read_to_string(project.path("results/sweep/sweep.csv")).unwrap_or_default();
    wait_for(&mut child, || table().contains("running"));
    let live = project.command("list").stdout;
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(
        live.contains("running, 0 done") && project.command("list").stdout.contains("killed, 0 done"),
        "{live}"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_dumb_terminal_gets_no_colour() {
    let mut project = Project::new();
    project.write("terminal.sh", "exec script -qec \"'$1' $2\" /dev/null </dev/null");
    project.launcher = "sh terminal.sh".into();
    for (term, is_coloured) in [("xterm", true), ("dumb", false)] {
        project.variables.push(("TERM", term.into()));
        let screen = project.command("nosuch.toml").stdout;
        assert!(screen.contains("nosuch.toml") && screen.contains('\x1b') == is_coloured, "{screen:?}");
    }
}

#[test]
fn a_resume_keeps_the_times_of_earlier_events() {
    let project = Project::new();
    project.run("run", "train.checkpoint_every=5");
    project.copy_as_stopped_before("run", "resumed", 10);
    project.run("resumed", "train.checkpoint_every=5");
    let [then, now] = ["run", "resumed"]
        .map(|run| project.bytes(&format!("{run}/tensorboard/events.out.tfevents.0.runner")));
    let shared = then.iter().zip(&now).take_while(|(a, b)| a == b).count();
    assert!(
        then.len() == now.len() && (0.45..0.6).contains(&(shared as f64 / then.len() as f64)),
        "{shared}"
    );
}
