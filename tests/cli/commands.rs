//! The commands, and the run folder that scripts rely on.

use candle_core::DType;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_run_fills_its_folder() {
    let project = Project::new();
    let outcome = project
        .command("recipe.toml --set train.log_every=5")
        .expect(0, &["train 5/10, loss", "no evaluation"]);
    let run = format!("results/recipe/{}", project.list("results/recipe")[0]);
    assert!(outcome.stdout.contains("train.loss") && outcome.stdout.contains(&run));
    assert_eq!(
        project.list(&run),
        [
            ".location",
            ".lock",
            "checkpoints",
            "lineage.json",
            "lock.json",
            "metrics.jsonl",
            "model",
            "recipe.toml",
            "report.html",
            "split.bin",
            "split.json",
            "summary.json",
            "summary.md",
            "tensorboard"
        ]
    );
    let files = [
        "README.md",
        "config.json",
        "generation_config.json",
        "lineage.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ];
    assert_eq!(project.list(&format!("{run}/model")), files);
    let summary = project.json(&format!("{run}/summary.json"));
    assert_eq!(
        json!([summary["format"], summary["name"], summary["status"], summary["steps"]]),
        json!([1, "recipe", "finished", 10])
    );
    assert!(project.metric(&run, "perf.tokens_per_second") > 0.0);
    assert_eq!(project.metric(&run, "train.loss"), project.series(&run, "train.loss")[9]);
    assert_eq!(project.series(&run, "step"), Vec::from_iter((1..=10).map(f64::from)));
    assert!(project.text(&format!("{run}/recipe.toml")).contains(r#"path = "../../../samples.jsonl""#));
    assert_eq!(project.json(&format!("{run}/lock.json"))["models"]["target"]["source"], "../../../target");
}

#[test]
fn plan_shows_the_graph_and_does_no_work() {
    let project = Project::new();
    let plan = |settings: &str| {
        project.command(&format!("plan recipe.toml --json {settings}")).expect(0, &[]).json()
    };
    let node = |plan: &Value, name: &str| {
        plan["nodes"].as_array().unwrap().iter().find(|node| node["name"] == name).unwrap().clone()
    };
    let before = plan("");
    assert_eq!(before["trained_parameters"], 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 44 * 32 + 2 * 32));
    assert_eq!(before["optimizers"]["adamw"]["tensors"].as_array().unwrap().len(), 18);
    assert_eq!(node(&before, "data tokenize")["cached"], false);
    assert_eq!(
        node(&plan("--set loss.kl={}"), "loss.kl")["needs"][1],
        json!({"flow": "target_states", "from": "target states"})
    );
    assert!(!project.path("results").exists() && !project.path("cache").exists());
    project.run("run", "");
    let after = plan("--set train.epochs=2.5");
    assert_eq!(
        json!([node(&after, "data tokenize")["cached"], after["estimate"]["steps"]]),
        json!([true, 10])
    );
    assert_eq!(before["id"], project.json("run/lock.json")["id"]);
    assert!(project.command("plan recipe.toml").stdout.contains("14,720 trained"));
}

#[test]
fn export_writes_any_kept_step_in_any_type() {
    let project = Project::new();
    project.run("run", "train.checkpoint_every=4");
    std::fs::remove_file(project.path("samples.jsonl")).unwrap();
    project.command("export run --step 4 --dtype bf16 --out four").expect(0, &[]);
    let (exported, name) = (project.tensors("four/model.safetensors"), "layers.1.mlp.up_proj.weight");
    let trained = project.tensors("run/checkpoints/step-000004/weights.safetensors")[name]
        .to_dtype(DType::BF16)
        .unwrap();
    assert_eq!(
        exported[&format!("model.{name}")].to_vec2::<half::bf16>().unwrap(),
        trained.to_vec2::<half::bf16>().unwrap()
    );
    assert_eq!(project.json("four/config.json")["torch_dtype"], "bfloat16");
    project.command("export run --step 5 --out five").expect(2, &["no checkpoint of step 5", "[4, 8, 10]"]);
    project.command("export run --out four").expect(2, &["not an empty folder"]);
    project.halve("run/checkpoints/step-000008/weights.safetensors");
    project
        .command("export run --step 8 --out eight")
        .expect(2, &["step-000008 is damaged", "weights.safetensors"]);
}

#[test]
fn generate_decodes_text_and_ids() {
    let project = Project::new();
    project.run("run", "");
    let generate = |flags: &str| project.command(&format!("generate target --max-new-tokens 16 {flags}"));
    let (plain, drafted) = (
        generate("--prompt Hello --json").json(),
        generate("--prompt Hello --json --draft run/model").json(),
    );
    assert!(plain["text"].is_string() && plain["rounds"].is_null() && drafted["rounds"].is_array());
    assert_eq!(drafted["ids"], plain["ids"]);
    assert_eq!(generate("--prompt Hello").stdout, format!("{}\n", plain["text"].as_str().unwrap()));
    let sampled = |seed: u32| {
        generate(&format!("--ids 5,6 --temperature 1 --draft run/model --seed {seed}")).expect(0, &[]).stdout
    };
    assert!(sampled(1) == sampled(1) && sampled(1) != sampled(2));
    generate("--ids 5,320").expect(2, &["id 320"]);
    assert_eq!(generate("--ids 5,6 --temperature 1 --draft run --seed 1").expect(0, &[]).stdout, sampled(1));
    generate("").expect(2, &["--prompt"]);
}

#[test]
fn the_starter_and_the_shipped_recipes_are_valid() {
    let project = Project::new();
    project.command("new starter.toml").expect(0, &[]);
    assert_eq!(project.text("starter.toml"), project.command("new").stdout);
    project.command("new starter.toml").expect(2, &["already exists"]);
    project.command("starter.toml --set target.source=target --set model.draft_vocab_size=99 --set train.steps=2 --set data.max_new_tokens=4").expect(0, &[]);
    project.command("recipes/quickstart.toml").expect(2, &["runner new --shipped"]);
    project.command("new --shipped").expect(0, &[]);
    project.command("new --shipped").expect(2, &["recipes already exists"]);
    copy(&fixture("voxtral"), &project.path("voxtral"));
    copy(&fixture("voxtral/clip.wav"), &project.path("clip.wav"));
    copy(&fixture("whisper/model"), &project.path("whisper"));

    copy(&fixture("pretraining/train_i32.npy"), &project.path("shard.npy"));
    project.write("play.txt", "To be.");
    project.write(
        "data/piqa/valid.jsonl",
        r#"{"text": "a b", "goal": "a", "sol1": "b", "sol2": "c", "label": 0}"#,
    );
    // Flags do not reach a parent.
    project.write("solutions.jsonl", "{\"answer\": \"It is 4.\"}\n");
    let local =
        "unset = ['data.sha256', 'eval']\nextends = 'whole.toml'\ndata.path = '../../solutions.jsonl'";
    project.write("recipes/chain/whole.toml", project.text("recipes/chain/pretrain.toml"));
    project.write("recipes/chain/pretrain.toml", local);
    let shipped = glob::glob(project.path("recipes/**/*.toml").to_str().unwrap()).unwrap();
    let shipped = shipped
        .map(|path| path.unwrap().strip_prefix(project.path("")).unwrap().to_str().unwrap().to_owned());
    for recipe in shipped.chain(["starter.toml".into()]) {
        // Tiny stand-ins for what is downloaded, or is the user's to supply.
        let stand_ins = match recipe.trim_start_matches("recipes/") {
            "voxtral_smoke.toml" | "ivme_smoke.toml" => "",
            "ivme_pretrain.toml" => {
                "data.path=recipes/data/llmc_batch.bin eval.path=recipes/data/llmc_batch.bin eval.overlap=allow"
            }
            "published/llmc_gpt2.toml" => "model.source=target",
            "published/lambada.toml" => {
                "model.source=target eval.tasks.lambada.path=data/piqa/valid.jsonl --unset=eval.tasks.lambada.sha256"
            }
            "finetune/smollm_gsm8k_lora.toml" => {
                "model.source=target eval.tasks.gsm8k.path=solutions.jsonl --unset=eval.tasks.gsm8k.sha256"
            }
            "published/piqa.toml" => "model.source=target",
            "sweeps/pruning_on_piqa.toml" => "target.source=target sweep.grid.\"prune.keep\"=[2]",
            "chain/whole.toml" => continue,
            name if name.starts_with("chain/") || name.starts_with("smoke/") => "",
            "fractus_1b.toml" => "data.path=shard.npy",
            name if name.contains("shakespeare") || name == "fractus_small.toml" || name.contains("muon") => {
                "data.path=play.txt --unset=data.sha256"
            }
            "voxtral_distill.toml" => {
                "target.source=recipes/data/voxtral_smoke/model prune.keep=2 data.path=recipes/data/voxtral_smoke/clips data.holdout=1"
            }
            "voxtral_distill_from_labels.toml" => {
                "target.source=voxtral/target prune.keep=2 data.path=voxtral/labels data.holdout=1"
            }
            "voxtral_dflash.toml" => {
                "target.source=recipes/data/voxtral_smoke/model data.path=recipes/data/voxtral_smoke/clips data.holdout=1"
            }
            "sweeps/voxtral_grid.toml" => {
                "target.source=recipes/data/voxtral_smoke/model data.path=recipes/data/voxtral_smoke/clips data.holdout=1 \
                 sweep.grid.\"prune.keep_layers\"=[[0]]"
            }
            name if name.starts_with("speech/whisper") => {
                "target.source=whisper prune.keep=2 data.path=recipes/data/voxtral_smoke/clips eval.path=clip.wav"
            }
            "sweeps/smollm_layers_and_losses.toml" => {
                "target.source=target sweep.grid.\"prune.keep_layers\"=[[0]]"
            }
            "smollm_eagle3_long.toml" => {
                "target.source=target model.draft_vocab_size=9 --unset=model.init --unset=model.init_mismatch"
            }
            "published/eagle_lite.toml" => "target.source=target data.path=play.txt",
            "published/dflash.toml" | "published/dspark.toml" => {
                "target.source=target data.path=samples.jsonl"
            }
            "published/eagle3.toml" => {
                "target.source=target data.path=samples.jsonl model.draft_vocab_size=9"
            }
            "sweeps/draft_methods.toml" => {
                "target.source=target model.draft_vocab_size=9 vars={kept=[0],read=[0,1,2]}"
            }
            "smollm_dflash.toml" => "target.source=target --unset=model.target_layers",
            name if ["eagle", "quickstart", "starter", "little"].iter().any(|part| name.contains(part)) => {
                "target.source=target model.draft_vocab_size=9"
            }
            _ => "target.source=target prune.keep=2",
        };
        let flags: String = stand_ins
            .split_whitespace()
            .map(|word| if word.starts_with("--") { format!(" {word}") } else { format!(" --set {word}") })
            .collect();
        project.command(&format!("plan {recipe}{flags}")).expect(0, &[]);
    }
    assert_eq!(
        project.command("plan recipes/ivme_smoke.toml --json").json()["trained_parameters"],
        22_028_160
    );
    let plan = project.command("plan recipes/fractus_1b.toml --set data.path=shard.npy --json");
    assert_eq!(plan.json()["parameters"], 1_048_631_458);
}

#[test]
fn the_page_of_shipped_recipes_names_every_one() {
    let project = Project::new();
    project.command("new --shipped").expect(0, &[]);
    let page = project.text("recipes/README.md");
    let folder = project.path("recipes");
    let recipes = Vec::from_iter(glob::glob(folder.join("**/*.toml").to_str().unwrap()).unwrap());
    assert!(!recipes.is_empty());
    for recipe in recipes {
        let recipe = recipe.unwrap();
        let name = recipe.strip_prefix(&folder).unwrap().display();
        assert!(page.contains(&format!("| `{name}` |")), "recipes/README.md has no row for {name}");
    }
}

#[test]
fn schema_and_completions_print() {
    let project = Project::new();
    assert_eq!(
        project.command("schema").stdout,
        std::fs::read_to_string(repository("schemas/recipe.json")).unwrap()
    );
    assert!(project.command("completions zsh").stdout.contains("--draft-tokens"));
}

#[test]
fn the_doctor_checks_every_op_in_both_precisions() {
    let project = Project::new();
    let report = project.command("doctor --device cpu --json").expect(0, &[]).json();
    let checks = report["checks"].as_array().unwrap();
    assert!(
        checks.iter().all(|check| check["error"].as_f64().unwrap() <= check["tolerance"].as_f64().unwrap())
    );
    assert!(checks.iter().any(|check| check["op"] == "attention" && check["precision"] == "bf16"));
    let advice = if cfg!(feature = "cuda") { "nvidia-smi" } else { "--features cuda" };
    project.command("doctor --device cuda:99").expect(2, &[advice]);
    project.command("selftest --device cuda:99").expect(2, &[advice]);
    project.attempt("run", "train.device=cuda:99").expect(2, &[advice, "train.device"]);
}

#[test]
#[ignore = "slow"]
fn slow_the_self_test_runs_every_smoke_recipe_and_leaves_only_its_report() {
    let project = Project::new();
    let before = project.list("");
    project.command("selftest --device cpu --tiny --out report.json").expect(0, &["to the same weights"]);
    assert_eq!(project.list("").len(), before.len() + 1);
    let report = project.json("report.json");
    let parts = report["parts"].as_array().unwrap();
    assert!(report["complete"] == true && parts.iter().all(|part| part["passed"] == true));
    for recipe in std::fs::read_dir(repository("recipes/smoke")).unwrap() {
        let name = format!("smoke/{}", recipe.unwrap().file_name().display());
        let part = parts.iter().find(|part| part["name"] == *name);
        let losses = part.map(|part| part["details"]["bf16"]["losses"].as_array().unwrap().len());
        assert_eq!(losses, (!name.contains("target") && !name.contains("timing")).then_some(5), "{name}");
    }
    assert!(parts.last().unwrap()["details"]["tokens_per_second"].as_f64().unwrap() > 0.0);
}
