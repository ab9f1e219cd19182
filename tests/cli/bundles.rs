//! Handing a result over: bundles, and reproducing sweeps.

use crate::support::*;
use crate::variables::SWEEP;

/// Another project, which has nothing but the bundle of `source`.
fn handed_over(project: Project, source: &str) -> Project {
    project.command(&format!("bundle {source} --out gift")).expect(0, &[]);
    let colleague = Project::new();
    colleague.remove("target");
    std::fs::remove_file(colleague.path("samples.jsonl")).unwrap();
    copy(&project.path("gift"), &colleague.path("in/gift"));
    colleague
}

/// How many runs of its bundle come out bit-identical.
fn identical_runs(colleague: &Project) -> usize {
    colleague.command("reproduce in/gift").expect(0, &[]).stdout.matches("verdict: bit-identical").count()
}

#[test]
fn a_chain_is_trained_again_from_its_bundle() {
    let project = crate::chains::project();
    let draft = project.folder_after("draft.toml");
    assert_eq!(
        project
            .command(&format!("reproduce {draft}"))
            .expect(0, &[])
            .stdout
            .matches("verdict: bit-identical")
            .count(),
        1
    );
    project.command(&format!("bundle {draft} --out target")).expect(2, &["not an empty folder"]);
    let rows = project.text("rows.jsonl");
    project.write("rows.jsonl", noise_rows(1..41));
    project
        .command(&format!("bundle {draft} --out gift"))
        .expect(2, &["rows.jsonl has changed since the run read it"]);
    project.write("rows.jsonl", rows);
    let colleague = handed_over(project, &draft);
    assert_eq!(
        (colleague.list("in/gift/inputs"), colleague.list("in/gift/parents").len()),
        (vec!["rows.jsonl".into()], 2)
    );
    assert_eq!(identical_runs(&colleague), 3);
}

#[test]
fn local_models_checkpoints_and_globs_go_along() {
    let project = Project::new();
    copy(&project.path("samples.jsonl"), &project.path("shards/a.jsonl"));
    project.write("shards/secret.txt", "not read");
    project.write("target/.env", "not read");
    project.run("first", "data.path=shards/*.jsonl");
    project.run("second", "data.path=shards/*.jsonl --from=first train.steps=12");
    let colleague = handed_over(project, "second");
    assert!(
        colleague.list("in/gift/inputs/shards") == ["a.jsonl"]
            && !colleague.path("in/gift/inputs/target/.env").exists()
    );
    assert!(colleague.command("reproduce in/gift").expect(0, &[]).stdout.contains("bit-identical"));
}

#[test]
fn a_sweep_reproduces_from_its_own_folder_and_from_its_bundle() {
    let project = crate::variables::project(&format!(
        "{SWEEP}[sweep.zip]\n'vars.file' = ['rows', 'more/rows']\n'vars.test' = ['a.jsonl', '@']"
    ));
    project.edit("recipe.toml", "\"rows.jsonl\" }", "\"${vars.file}.jsonl\" }\neval.path = '${vars.test}'");
    project.edit("recipe.toml", "@", project.path("more/b.jsonl").to_str().unwrap());
    project.write("more/rows.jsonl", noise_rows(40..80));
    for file in ["a.jsonl", "more/b.jsonl"] {
        project.write(file, noise_rows(80..84));
    }
    let sweep = project.folder_after("recipe.toml --set vars.lr=1e-2");
    std::fs::remove_file(project.path("recipe.toml")).unwrap();
    assert!(!project.text(&format!("{sweep}/recipe.toml")).contains("runner é"));
    let again = project.command(&format!("reproduce {sweep}")).expect(0, &[]);
    assert!(
        again.stdout.contains("verdict: bit-identical") && again.stderr.matches("after 4 steps").count() == 4,
        "{again:?}"
    );
    let changed = project.command(&format!("reproduce {sweep} --set train.steps=9")).expect(3, &[]).stdout;
    assert!(changed.contains("differ from the record: train.steps"), "{changed}");

    let colleague = handed_over(project, &sweep);
    assert!(colleague.command("reproduce in/gift").expect(0, &[]).stdout.contains("verdict: bit-identical"));
}

#[test]
fn a_moved_sweep_reproduces_and_keeps_neither_secrets_nor_its_folders_name() {
    let project = Project::scratch("sweep.grid.'vars.n' = [1, 2]");
    let hash = crate::hub_server::sha256(noise_rows(90..94).as_bytes());
    project.write(&format!("cache/downloads-v1/{hash}"), noise_rows(90..94));
    for number in [1, 2] {
        project.write(&format!("rows{number}.jsonl"), noise_rows(20 * number..20 * number + 20));
    }
    let variables = format!(
        "vars = {{ root = '{}', key = 'SECRET' }}\neval = {{ sha256 = '{hash}', path = \"${{'http://127.0.0.1:9/' ~ vars.n ~ '.jsonl?a=SECRET&b=' ~ vars.key}}\" }}\n",
        project.path("").to_str().unwrap().trim_end_matches('/')
    );
    project.write(
        "recipe.toml",
        variables
            + &project.text("recipe.toml").replace("'rows.jsonl'", "'${vars.root}/rows${vars.n}.jsonl'"),
    );
    let sweep = project.folder_after("recipe.toml");
    std::fs::rename(project.path(&sweep), project.path("paper")).unwrap();
    let shown = project.text("paper/recipe.toml") + &project.command("plan recipe.toml").stdout;
    assert!(!shown.contains("SECRET") && !shown.contains("runner é"), "{shown}");
    project.command("bundle paper --out gift").expect(0, &[]);
    for source in ["paper", "gift"] {
        assert!(
            project
                .command(&format!("reproduce {source}"))
                .expect(0, &[])
                .stdout
                .contains("verdict: bit-identical")
        );
    }
}

#[test]
fn a_parent_that_has_moved_is_found_by_its_id() {
    let project = crate::chains::project();
    let tune = project.folder_after("tune.toml");
    std::fs::rename(project.path("results/recipe"), project.path("results/old")).unwrap();
    project.command(&format!("export {tune} --out exported")).expect(0, &[]);
    let colleague = handed_over(project, &tune);
    assert_eq!(identical_runs(&colleague), 2);
}

#[test]
fn a_users_own_recipe_in_a_sweeps_folder_stays() {
    let project = Project::scratch("sweep.seeds = 2");
    let own = project.text("recipe.toml");
    project.run(".", "");
    assert_eq!(project.text("recipe.toml"), own);
    assert!(
        project.command("reproduce . --out again").expect(0, &[]).stdout.contains("verdict: bit-identical")
    );
}

#[test]
fn a_verdict_short_of_bit_identical_names_a_cause() {
    let mut project = Project::scratch("");
    project.run("run", "");
    let recorded = project.json("run/lock.json")["instructions"].clone();
    project.variables.push(("RUNNER_SIMD", "portable".into()));
    let said = project.command("reproduce run").expect(0, &[]).stdout;
    assert_eq!(said.contains("changed: the vector instructions were"), recorded != "PORTABLE", "{said}");
    project.variables.pop();
    project.edit_json("run/summary.json", |summary| summary["weights_sha256"] = "0".into());
    assert!(
        project.command("reproduce run").expect(0, &[]).stdout.contains("cause: the settings, the inputs")
    );
    project.edit_json("run/lock.json", |lock| lock["instructions"] = serde_json::Value::Null);
    assert!(
        project
            .command("reproduce run")
            .expect(0, &[])
            .stdout
            .contains("does not say which vector instructions")
    );
}
