//! Fractus, carried state, the second pass, and merging.

use serde_json::json;

use crate::support::*;

/// The settings of `fixtures/fractus/expected.json`.
pub const GOLDEN: &str = r#"
data = { kind = "tokens", path = "shard.npy", seq_len = 8, order = "sequential" }
loss = { cross_entropy = {}, load_balance = { weight = 0.02 } }
optimizer.sgd = { lr = 0.05, momentum = 0.9 }
train = { steps = 6, batch_size = 3 }

[model]
kind = "fractus"
init = "init.pt"
routing = "last"
vocab_size = 61
d_model = 16
n_layers = 2
n_heads = 2
d_head = 8
n_oscillators = 4
coupling_rank = 2
n_experts = 8
expert_d_ff = 24
siren_rank = 4
"#;
const SECOND: &str = "train.scheduled_sampling={mode='second_pass',temperature=0.9,weight=0.5}";

fn project() -> Project {
    let project = Project::new();
    copy(&fixture("fractus"), &project.path(""));
    project.write("recipe.toml", GOLDEN);
    project
}

#[test]
fn six_updates_match_the_original_from_its_checkpoint() {
    let project = project();
    project.attempt("run", "").expect(0, &["loaded 49 tensors", "ignored 12", "attn_S"]);
    for (metric, name) in [
        ("loss.cross_entropy", "cross_entropy"),
        ("loss.load_balance", "load_balance"),
        ("train.grad_norm", "grad_norm"),
    ] {
        assert_near(&project.series("run", metric), &numbers(&project.json("expected.json")[name]), 1e-4);
    }
    assert!(project.series("run", "train.experts_in_use").iter().all(|used| (2.0..=6.0).contains(used)));
    project.command("generate run/model --ids 1,2").expect(2, &["not causal", "routing"]);
}

#[test]
fn the_carry_resumes_exactly_and_neither_evaluation_nor_recomputation_touches_it() {
    let project = project();
    for (index, split) in
        ["", "train.accumulate=2 train.scheduled_sampling.restore_carry=true"].into_iter().enumerate()
    {
        let [whole, resumed, quiet] = ["whole", "resumed", "quiet"].map(|name| format!("{name}{index}"));
        let settings = format!(
            "{SECOND} train.scheduled_sampling.batch_fraction=0.6 {split} data.holdout=4 train.checkpoint_every=3"
        );
        project.run(&whole, &format!("{settings} eval.every=2"));
        copy(&project.path(&whole), &project.path(&resumed));
        std::fs::remove_file(project.path(&resumed).join("summary.json")).unwrap();
        project.halve(&format!("{resumed}/checkpoints/step-000006/carry.safetensors"));
        project
            .attempt(&resumed, &format!("{settings} eval.every=2 train.recompute=true"))
            .expect(0, &["carry.safetensors", "from step 3"]);
        project.assert_same_run(&whole, &resumed);
        project.run(&quiet, &settings);
        assert_eq!(project.series(&quiet, "train.loss"), project.series(&whole, "train.loss"));
        assert_eq!(project.metric(&quiet, "eval.loss"), project.metric(&whole, "eval.loss"));
        assert!(!project.series(&whole, "loss.second_pass").is_empty());
    }
    project
        .attempt("whole0", &format!("{SECOND} train.batch_size=1 train.accumulate=3"))
        .expect(2, &["a different run"]);
}

#[test]
fn a_second_pass_has_its_own_update_or_shares_the_steps() {
    let project = project();
    let unmixed = format!("{SECOND} train.scheduled_sampling.token_fraction=0 train.clip_norm=false");
    let updates = |run: &str| {
        project.json(&format!("{run}/checkpoints/step-000006/state.json"))["state"]["updates"].clone()
    };
    project.run("own", &unmixed);
    project.run("shared", &format!("{unmixed} train.accumulate=2"));
    assert_eq!([updates("own"), updates("shared")], [12, 6]);

    // From the restored carry, an unmixed second pass is the first again, with half its cross-entropy.
    project
        .run("twice", &format!("{unmixed} train.accumulate=2 train.scheduled_sampling.restore_carry=true"));
    project.run("once", "train.clip_norm=false train.accumulate=2 loss.cross_entropy.weight=1.5 loss.load_balance.weight=0.04");
    assert_eq!(project.series("twice", "loss.second_pass"), project.series("twice", "train.loss"));
    for metric in ["train.grad_norm", "loss.cross_entropy"] {
        assert_near(&project.series("twice", metric), &project.series("once", metric), 1e-3);
    }
    assert_ne!(project.series("shared", "loss.second_pass")[0], project.series("shared", "train.loss")[0]);
}

#[test]
fn a_second_pass_of_an_ordinary_decoder_reads_its_own_predictions() {
    let project = Project::new();
    let frozen = format!("{SECOND} optimizer.adamw.lr=0 train.steps=3");
    project.run("clean", &format!("{frozen} train.scheduled_sampling.token_fraction=0"));
    project.run("mixed", &frozen);
    assert_eq!(project.series("clean", "loss.second_pass"), project.series("mixed", "train.loss"));
    assert_ne!(project.series("mixed", "loss.second_pass")[0], project.series("mixed", "train.loss")[0]);
    project
        .attempt("bad", &format!("{SECOND} train.scheduled_sampling.restore_carry=true"))
        .expect(2, &["carries a state"]);
    project
        .attempt("bad", "loss.load_balance={}")
        .expect(2, &["[loss.load_balance] needs router statistics"]);
}

#[test]
fn streams_continue_each_row_across_micro_batches() {
    let project = project();
    let frozen = "data.order=streams optimizer.sgd.lr=0 train.batch_size=2";
    project.run("steps", &format!("{frozen} train.steps=4"));
    project.run("micro", &format!("{frozen} train.steps=2 train.accumulate=2"));
    let pairs =
        Vec::from_iter(project.series("steps", "train.loss").chunks(2).map(|pair| (pair[0] + pair[1]) / 2.0));
    assert_near(&project.series("micro", "train.loss"), &pairs, 1e-9);
}

#[test]
fn every_switch_changes_the_losses_and_the_flaws_are_real() {
    let project = project();
    let keys = "top_k=2 top_k=3 routing=token router_input=alternating embedding_std=0.1 carry_decay=0.5 gate_temperature=1 \
                siren_rank=0 n_levels=1 trainable=['blocks.0.*']";
    let mut seen = Vec::new();
    for (index, key) in keys.split_whitespace().enumerate() {
        project.run(&format!("run{index}"), &format!("--unset=model.init model.{key}"));
        let losses = project.series(&format!("run{index}"), "train.loss");
        assert!(!seen.contains(&losses), "{key}");
        seen.push(losses);
    }
    assert!(seen[0][0] > 10.0 && seen[4][0] < 4.5);
    project.run(
        "spread",
        "--unset=model.init model.routing=token model.router_input=alternating train.precision=bf16",
    );
    assert!(
        project.series("spread", "train.experts_in_use")[0] > 6.0
            && project.series("run2", "train.experts_in_use")[0] < 5.0
    );
}

#[test]
fn a_checkpoint_of_other_sizes_is_cropped_skipped_and_reported() {
    let project = project();
    let smaller = "model.n_experts=6 model.n_layers=1 model.coupling_rank=3";
    project.attempt("bad", smaller).expect(2, &["coupling_u with shape [4, 2]", "init_mismatch"]);
    let report = ["cropped 8", "moe.V1 [8, 16, 4] to [6, 16, 4]", "skipped 2", "ignored 34"];
    project.attempt("run", &format!("{smaller} model.init_mismatch=crop train.steps=0")).expect(0, &report);
    project.run("whole", "train.steps=0");
    let experts = |run: &str| {
        project.tensors(&format!("{run}/model/model.safetensors"))["blocks.0.moe.U2"]
            .to_vec3::<f32>()
            .unwrap()
    };
    assert_eq!(experts("run"), experts("whole")[..6]);
    project.attempt("bad", "model.init_key=weights").expect(2, &["no dict under `weights`", "model_state"]);
    project.attempt("bad", "model.init_key=config").expect(2, &["no tensor", "init_key"]);
    project.attempt("bad", "model.init=absent.pt").expect(2, &["absent.pt does not exist"]);
}

#[test]
fn the_mean_of_independent_runs_is_a_model_and_a_start() {
    let project = project();
    project.run("a", "model.routing=token");
    project.run("b", "model.routing=token seed=1 data.start_token=72");
    std::fs::rename(project.path("b/model"), project.path("b-model")).unwrap();
    project.command("merge a b --out mean").expect(0, &["b has no model/ folder"]);
    let [a, b, mean] =
        ["a/model", "b-model", "mean"].map(|folder| project.tensors(&format!("{folder}/model.safetensors")));
    assert_eq!(project.list("mean"), ["README.md", "config.json", "lineage.json", "model.safetensors"]);
    for (name, a) in &a {
        let flat = |tensor: &candle_core::Tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap();
        assert_eq!(flat(&mean[name]), flat(&((a + &b[name]).unwrap() * 0.5).unwrap()), "{name}");
    }
    project.write(
        "next.toml",
        GOLDEN.split("[model]").next().unwrap().to_owned() + "model = { kind = 'fractus', init = 'mean' }",
    );
    project.command("next.toml --out next").expect(0, &["loaded 49 tensors"]);
    let generate = |flags: &str| {
        project
            .command(&format!("generate mean --ids 1,2 --max-new-tokens 30 --json {flags}"))
            .expect(0, &[])
            .json()
    };
    assert!(
        numbers(&generate("")["ids"]).len() == 30
            && generate("--temperature 1") != generate("--temperature 1 --seed 1")
    );

    project.run("c", "");
    project.command("merge a c --out bad").expect(2, &["`routing`, which is \"token\" and \"last\""]);
    project.command("merge a b --out mean").expect(2, &["not an empty folder"]);
    assert!(!project.path("bad").exists());
}

#[test]
fn drafts_merge_if_they_share_their_vocabulary_and_fractus_can_be_one() {
    let project = Project::new();
    let plain = project.command("generate target --ids 5,6 --max-new-tokens 20 --json").json();
    let fresh = "prune=false --unset=model.trainable model.draft_vocab_size=40 loss.kl={} train.steps=2";
    let fractus = "model={kind='fractus',d_model=16,n_layers=1,n_heads=2,n_experts=4,expert_d_ff=8,siren_rank=2,routing='token'}";
    for (index, kind) in ["model.kind=eagle3", fractus].into_iter().enumerate() {
        for (run, more) in [("a", ""), ("b", "data.order=shuffled"), ("c", "data.limit=4")] {
            project.run(&format!("{run}{index}"), &format!("{kind} {fresh} {more}"));
        }
        project.command(&format!("merge a{index} b{index}/model --out mean{index}")).expect(0, &[]);
        project.command(&format!("merge a{index} c{index} --out bad")).expect(2, &["draft vocabularies"]);
        let drafted = project
            .command(&format!("generate target --ids 5,6 --max-new-tokens 20 --json --draft mean{index}"))
            .expect(0, &[])
            .json();
        assert_eq!(json!(drafted["ids"]), plain["ids"]);
    }
}
