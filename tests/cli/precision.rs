//! bf16 and int8 on a CPU.

use crate::support::*;

const DRAFT: &str = "prune=false model={kind='eagle3',depth=2,target_layers=[0,1],trainable=['*']} loss.kl={} \
                     data={kind='prompts',path='prompts.jsonl',max_new_tokens=12,holdout=3} \
                     eval.speculative={draft_tokens=3,timed_prompts=0}";

fn project() -> Project {
    let project = Project::new();
    let prompts = (0..16).map(|number| format!("{{\"prompt\": \"Tell me, what is {}?\"}}\n", number * 37));
    project.write("prompts.jsonl", String::from_iter(prompts));
    project
}

#[test]
fn an_int8_target_has_its_own_stages_and_says_how_close_it_is() {
    let project = project();
    project.run("exact", DRAFT);
    assert_eq!(project.plan(DRAFT)["id"], project.plan(&format!("{DRAFT} target.precision=source"))["id"]);
    let int8 = format!("{DRAFT} target.precision=int8");
    let nodes = project.plan(&int8)["nodes"].as_array().unwrap().clone();
    let is_pending = |end: &str| {
        nodes.iter().any(|node| node["name"].as_str().unwrap().ends_with(end) && node["cached"] == false)
    };
    assert!(is_pending("answer") && is_pending("agreement"), "{nodes:?}");

    let said = project.run("stored", &format!("{int8} target.states=stored")).stdout;
    assert!(said.contains("The int8 target chooses") && said.contains("The int8 matmuls ran on"), "{said}");
    assert!((0.8..=1.0).contains(&project.metric("stored", "target.agreement")));
    assert!(project.json("exact/summary.json")["metrics"]["target.agreement"].is_null());
    project.run("live", &format!("{int8} target.states=live --force"));
    assert_eq!(project.series("live", "train.loss"), project.series("stored", "train.loss"));
    assert_ne!(project.series("live", "train.loss"), project.series("exact", "train.loss"));

    let answers = |flags: &str| {
        project
            .command(&format!("generate target --prompts prompts.jsonl --max-new-tokens 40 {flags}"))
            .expect(0, &[])
            .stdout
    };
    assert_eq!(answers("--precision int8 --draft stored"), answers("--precision int8"));
    assert_eq!(answers("--draft stored"), answers(""));
    assert_ne!(answers("--precision int8"), answers(""));
}

#[test]
fn a_pruned_draft_of_an_int8_target_keeps_its_exact_weights() {
    let project = project();
    project.run("run", "target.precision=int8 loss.kl={} train.precision=bf16");
    let [source, export] =
        ["target", "run/model"].map(|folder| project.tensors(&format!("{folder}/model.safetensors")));
    let name = "model.embed_tokens.weight";
    assert_eq!(export[name].to_vec2::<f32>().unwrap(), source[name].to_vec2::<f32>().unwrap());
}

#[test]
fn bf16_follows_f32_and_gives_the_same_weights_on_portable_instructions() {
    let mut project = project();
    let settings = "loss.kl={} optimizer.muon.lr=0.02";
    project.run("f32", settings);
    let settings = format!("{settings} train.precision=bf16 target.precision=int8");
    project.run("own", &format!("{settings} target.states=stored"));
    let expected = project.series("f32", "train.loss");
    assert_near(&project.series("own", "train.loss"), &expected, 0.02 * expected[0]);
    project.remove("cache");
    project.variables.push(("RUNNER_SIMD", "portable".into()));
    project.run("twin", &format!("{settings} target.states=live --force"));
    let [own, twin] = ["own", "twin"].map(|run| project.json(&format!("{run}/summary.json")));
    assert_eq!(own["weights_sha256"], twin["weights_sha256"]);
    assert_eq!(
        twin["matmul_paths"],
        serde_json::json!({ "bf16": "PORTABLE (emulated)", "int8": "PORTABLE" })
    );
}
