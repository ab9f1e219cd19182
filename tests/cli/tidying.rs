//! Finding runs, and removing what they no longer need.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn runs_are_filtered_sorted_and_named_by_the_start_of_their_ids() {
    let project = Project::scratch("");
    for (out, lr) in [("a", "1e-3"), ("b", "1e-2")] {
        project.run(&format!("results/{out}"), &format!("optimizer.adamw.lr={lr}"));
    }
    project.run(
        "results/sweep",
        "name=many sweep.seeds=3 sweep.variants.size={small={},wide={'model.hidden_size'=64}}",
    );
    let list = |flags: &str| {
        project.command(&format!("list --json {flags}")).expect(0, &[]).json().as_array().unwrap().clone()
    };
    let all = list("");
    assert_eq!([&all[0]["settings"], &all[2]["trials"]], [&json!({ "optimizer.adamw.lr": 1e-3 }), &json!(6)]);
    assert!(all[0]["bytes"].as_u64() > Some(50_000) && all[0]["date"].as_str().unwrap().ends_with('Z'));
    assert_eq!(list("--where optimizer.adamw.lr=0.001")[0]["folder"], "results/a");
    for (flags, count) in [
        ("--where size=wide", 3),
        ("--where name=many --where seed>=1", 4),
        ("--where status!=finished", 0),
        ("--where data.path=rows.jsonl", 8),
    ] {
        assert_eq!(list(flags).len(), count, "{flags}");
    }
    assert!(list("--sort train.loss").iter().map(|run| run["metrics"]["train.loss"].as_f64()).is_sorted());
    project.command("list --where optimizer.adamw.lrr=1").expect(2, &["did you mean `optimizer.adamw.lr`?"]);
    project.command("list --sort train.los").expect(2, &["did you mean `train.loss`?"]);

    let start = |run: &Value| run["id"].as_str().unwrap()[..6].to_owned();
    let [a, b, sweep] = [0, 1, 2].map(|index| start(&all[index]));
    for command in [
        format!("compare {a} {b}"),
        format!("table {sweep}"),
        format!("export {a} --out model"),
        format!("recipe.toml --from {a} --set train.steps=6"),
    ] {
        project.command(&command).expect(0, &[]);
    }
    project.command("report 0000000").expect(2, &["no id under results/ starts with that"]);
    project.edit_json("results/b/lock.json", |lock| lock["id"] = format!("{a}000000").into());
    project.command(&format!("report {a}")).expect(2, &["2 ids start with"]);

    let compared = project.command("compare results/sweep results/a").expect(0, &[]).stdout;
    assert!(
        compared.lines().all(|line| line.chars().count() < 120) && compared.contains("model.hidden_size"),
        "{compared}"
    );
}

#[test]
fn clean_keeps_exports_records_and_what_others_need() {
    let project = Project::scratch("");
    project.edit("recipe.toml", "steps = 4", "steps = 4, checkpoint_every = 1");
    project.run("results/parent", "");
    project.run("child", "--from=results/parent/checkpoints/step-000002 train.steps=6");
    project.run("results/warm", "model.init=results/parent/checkpoints/step-000003/weights.safetensors");
    project.run("results/lost", "seed=1");
    project.remove("results/lost/model");
    for (number, name) in (1..).zip(["stopped", "removed", "far"]) {
        project.write(&format!("{name}.jsonl"), noise_rows(40 * number..40 * number + 40));
    }
    let child = project.start_endless("results/stopped", "data.path=stopped.jsonl");
    signal(&child, "TERM");
    Outcome::of(child).expect(143, &[]);
    project.run("results/removed", "data.path=removed.jsonl");
    project.remove("results/removed");
    let elsewhere = tempfile::tempdir().unwrap();
    project.run(elsewhere.path().to_str().unwrap(), "data.path=far.jsonl");

    let state = || {
        ["parent", "warm", "lost", "stopped"]
            .map(|run| project.list(&format!("results/{run}/checkpoints")).len())
    };
    assert!(project.command("clean").expect(0, &[]).stdout.contains("step-000001, step-000004"));
    assert_eq!((state(), project.list("cache/stages").len()), ([4, 4, 4, 1], 4));
    let files = project.list("results/parent");
    project.command("clean --yes").expect(0, &[]);
    assert_eq!((state(), project.list("cache/stages").len()), ([2, 0, 4, 1], 3));
    assert_eq!(project.list("results/parent"), files);
    assert!(project.command("clean").stdout.contains("nothing to remove"));
    assert!(project.command("reproduce child").expect(0, &[]).stdout.contains("bit-identical"));
    project.run("results/parent", "").expect(0, &["already finished"]);

    project.run("bare", "export.model=false sweep.grid.seed=[7,8]");
    project.command("clean bare --yes").expect(0, &[]);
    let kept = crate::sweeps::rows(&project, "bare")
        .into_iter()
        .map(|row| project.list(&format!("bare/trials/{}/checkpoints", row["trial"])).len());
    assert!(kept.eq([4, 0]));

    // The runs of an earlier release left no word of their stages.
    project.remove("cache/users-v1");
    project.command("clean --yes").expect(0, &[]);
    assert_eq!(project.list("cache/stages").len(), 2);
}
