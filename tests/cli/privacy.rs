//! What is recorded or shown has no secret, no home folder and no control character.

use std::path::Path;

use crate::hub_server::{Hub, sha256};
use crate::support::*;

/// The files under `folder` that hold `text`.
fn holding(folder: &Path, text: &str) -> Vec<String> {
    if folder.is_dir() {
        return folder.read_dir().unwrap().flat_map(|entry| holding(&entry.unwrap().path(), text)).collect();
    }
    let contents = String::from_utf8_lossy(&std::fs::read(folder).unwrap()).into_owned();
    Vec::from_iter(contents.contains(text).then(|| folder.display().to_string()))
}

#[test]
fn a_urls_password_and_query_are_used_and_never_kept() {
    let mut project = Project::new();
    let hub = Hub::serve(&mut project);
    hub.plain_files(&fixture("training"));
    let url = hub.address.replace("://", "://me:hunter2@") + "/samples.jsonl?signature=opensesame";
    let data = format!("path = '{url}'\nsha256 = '{}'", sha256(&project.bytes("samples.jsonl")));
    let recipe = RECIPE.replace("path = \"samples.jsonl\"", &data);
    project.write("recipe.toml", format!("{recipe}[sweep.grid]\n'data.path' = ['{url}']"));
    let outcomes = [
        project.attempt("wrong", &format!("data.sha256={}", "0".repeat(64))).expect(2, &["SHA-256"]),
        project.run("results/sweep", ""),
        project.run("results/run", "sweep=false"),
        project.command("plan recipe.toml --json"),
        project.command("plan recipe.toml --json --set sweep=false"),
        project.command("recipe.toml --set launch.kind=slurm --dry-run"),
        project.command("reproduce results/run").expect(0, &[]),
    ];
    assert!(hub.state().heard.contains("signature=opensesame") && hub.state().heard.contains("Basic "));
    for secret in ["hunter2", "opensesame"] {
        assert_eq!(holding(&project.path("results"), secret), [""; 0]);
        assert!(!format!("{outcomes:?}").contains(secret), "{outcomes:?}");
    }
}

#[test]
fn shared_files_do_not_name_the_home_folder() {
    let mut project = Project::new();
    let home = project.path("alice").to_str().unwrap().to_owned();
    project.variables.push(("HOME", home.clone()));
    copy(&project.path("target"), &project.path("alice/target"));
    for (name, rows) in [("a", 0..8), ("b", 8..16)] {
        project.write(&format!("alice/{name}.jsonl"), noise_rows(rows));
    }
    let axis = format!("[sweep]\nrank = false\n[sweep.grid]\n'data.path' = ['{home}/a.jsonl', '~/b.jsonl']");
    project.write("recipe.toml", format!("{RECIPE}{axis}"));
    project.run("out/sweep", "target.source=~/target");
    let trials = project.list("out/sweep/trials");
    let mut words = Vec::from_iter(
        trials.iter().map(|id| project.path(&format!("out/sweep/trials/{id}")).display().to_string()),
    );
    words.splice(0..0, ["merge", "--out", "out/mean"].map(String::from));
    Outcome::of(project.spawn_words(&words)).expect(0, &[]);
    assert_eq!(holding(&project.path("out"), "alice"), [""; 0]);
    assert!(project.text("out/mean/README.md").contains(&format!("recipe ({})", trials[0])));
    project.command(&format!("reproduce out/sweep/trials/{}", trials[0])).expect(0, &[]);
}

#[test]
fn control_characters_are_escaped_everywhere() {
    let project = Project::new();
    project.write("a\x1b[2J.jsonl", project.text("samples.jsonl"));
    copy(&project.path("target"), &project.path("t\x1b[1m"));
    project.write("recipe.toml", format!("{RECIPE}[sweep.grid]\n'data.path' = [\"a\\u001b[2J.jsonl\"]"));
    let settings = "data.seq_len=16 target.source=t\x1b[1m";
    let outcomes = [
        project.run("out/sweep", settings),
        project.run("out/\x1b[31m", &format!("{settings} sweep=false data.path=a\x1b[2J.jsonl")),
        project.command("plan recipe.toml"),
        project.command("list out"),
    ];
    for Outcome { stdout, stderr, .. } in &outcomes {
        assert!(
            stdout.contains("\\u{1b}") && !stdout.contains('\x1b') && !stderr.contains('\x1b'),
            "{stdout}{stderr}"
        );
    }
    for table in ["sweep.md", "sweep.csv"] {
        assert!(!project.text(&format!("out/sweep/{table}")).contains('\x1b'));
    }
}
