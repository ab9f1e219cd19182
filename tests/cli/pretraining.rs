//! Models from scratch, token streams, the optimizers beside AdamW, and averaged weights.

use serde_json::json;

use crate::refusals::Refusals;
use crate::support::*;

/// The settings of the `muon` case in `fixtures/pretraining/expected.json`.
const MUON: &str = r#"model.source = "target"
data = { kind = "tokens", path = "ids/train.bin", seq_len = 16, stride = 17, order = "sequential" }
optimizer.muon = { lr = 0.02, weight_decay = 0.1 }
optimizer.adamw = { lr = 3e-3, betas = [0.9, 0.95], weight_decay = 0.1 }
schedule = { kind = "wsd", warmup_steps = 2, decay_fraction = 0.4 }
train = { steps = 10, batch_size = 2, accumulate = 2, ema.decay = 0.9 }
eval.path = "ids/val.bin"
"#;
const GPT2: &str = "model={kind='gpt2',n_embd=24,n_layer=2,n_head=2,n_positions=16,bias=false}";
const LLAMA: &str =
    "model={kind='llama',hidden_size=24,intermediate_size=40,num_hidden_layers=2,num_attention_heads=2}";
const TEXT: &str = "data.kind=text data.path=play.txt data.tokenizer=char data.holdout=0.1 --unset=eval.path";

pub fn project() -> Project {
    let project = Project::new();
    project.write("recipe.toml", MUON);
    copy(&fixture("pretraining"), &project.path("ids"));
    project.write(
        "play.txt",
        (0..400).map(|line| format!("Line {line}: naïve words, and more.\n")).collect::<String>(),
    );
    project
}

#[test]
fn ten_steps_of_each_optimizer_follow_pytorch() {
    let project = project();
    let expected = project.json("ids/expected.json");
    for (case, lr, settings) in [
        ("muon", 0.02, ""),
        (
            "muon_match_adamw",
            3e-3,
            "optimizer.muon.lr=3e-3 optimizer.muon.scale=match_adamw train.ema.debias=false",
        ),
        ("sgd", 0.05, "optimizer=false optimizer.sgd={lr=0.05,momentum=0.9}"),
    ] {
        project.run(case, settings);
        let expected = &expected[case];
        for metric in ["loss", "grad_norm"] {
            assert_near(&project.series(case, &format!("train.{metric}")), &numbers(&expected[metric]), 1e-4);
        }
        assert_near(
            &Vec::from_iter(project.series(case, "train.lr").iter().map(|rate| rate / lr)),
            &numbers(&expected["rate"]),
            1e-12,
        );
        let finals = ["eval.loss", "eval.ema.loss"].map(|name| project.metric(case, name));
        assert_near(&finals, &numbers(&json!([expected["eval_loss"], expected["ema_eval_loss"]])), 1e-4);
    }
}

#[test]
fn every_optimizer_and_the_average_resume_exactly() {
    let project = project();
    let settings = format!(
        "{GPT2} model.vocab_size=320 optimizer.sgd={{lr=0.1,momentum=0.5,params=['norm.*']}} data.order=random eval.every=3 train.checkpoint_every=4"
    );
    project.run("whole", &settings);
    copy(&project.path("whole"), &project.path("broken"));
    for gone in ["checkpoints/step-000010", "checkpoints/step-000008", "model", "model-ema"] {
        std::fs::remove_dir_all(project.path("broken").join(gone)).unwrap();
    }
    std::fs::remove_file(project.path("broken/summary.json")).unwrap();
    project.attempt("broken", &settings).expect(0, &["resuming from step 4"]);
    project.assert_same_run("whole", "broken");
    project.command("export broken --ema --out averaged").expect(0, &[]);
    let weights = |folder: &str| project.bytes(&format!("{folder}/model.safetensors"));
    assert!(
        weights("averaged") == weights("whole/model-ema")
            && weights("averaged") == weights("broken/model-ema")
    );
    assert!(weights("averaged") != weights("whole/model"));
}

#[test]
fn muon_takes_only_the_hidden_matrices() {
    let project = project();
    let plan = project.command("plan recipe.toml --json --set optimizer.muon.params=['layers.1.*']").json();
    let names = |optimizer: &str| plan["optimizers"][optimizer]["tensors"].as_array().unwrap().clone();
    assert!(names("muon").iter().all(|name| name.as_str().unwrap().starts_with("layers.1.")
        && name.as_str().unwrap().ends_with("_proj.weight")));
    assert_eq!([names("muon").len(), names("adamw").len()], [7, 3 * 7 + 4 * 2 + 3]);
    project
        .attempt("run", "optimizer.adamw=false")
        .expect(2, &["embed_tokens.weight is trainable, but no optimizer updates it"]);
    project
        .attempt("run", "optimizer.muon.params=['lm_head.weight']")
        .expect(2, &["[optimizer.muon] has no tensor"]);
    project.attempt("run", "optimizer.sgd.lr=1").expect(2, &["[optimizer.sgd] has no tensor"]);
    project
        .attempt("run", "optimizer.muon.params=['layers.*'] optimizer.adamw.params=['*']")
        .expect(2, &["two optimizers both match"]);
}

#[test]
fn every_form_of_the_same_ids_trains_the_same() {
    let project = project();
    let raw = project.bytes("ids/train.bin");
    project.write("shards/9.bin", &raw[..50]);
    project.write("shards/10.BIN", &raw[50..]);
    project.write("wide.bin", Vec::from_iter(raw.chunks(2).flat_map(|id| [id[0], id[1], 0, 0])));
    project.run("raw", "");
    let files = ["train_llmc.bin", "train_llmc_u32.bin", "train_i32.npy", "train_u16.npy", "train_i64.npy"]
        .map(|name| format!("ids/{name}"));
    for (index, path) in files.iter().map(String::as_str).chain(["shards"]).enumerate() {
        project.run(&format!("run{index}"), &format!("data.path={path}"));
        project.assert_same_run("raw", &format!("run{index}"));
    }
    project.attempt("leak", "data.path=ids/*l.bin").expect(2, &["val.bin is held out"]);
    project.run("wide", "data.path=wide.bin data.dtype=u32 eval.path=ids/train_i32.npy");
    assert_eq!(project.series("wide", "train.loss"), project.series("raw", "train.loss"));
    project.attempt("bad", "data.path=wide.bin").expect(2, &["ids of 4 bytes", "u32"]);
}

#[test]
fn a_stream_starts_where_it_is_told_and_wraps() {
    let project = project();
    let frozen = "optimizer.muon.lr=0 optimizer.adamw.lr=0";
    project.run("whole", &format!("{frozen} train.steps=24"));
    project.run("later", &format!("{frozen} data.start_token=140 train.epochs=1"));
    let losses = project.series("whole", "train.loss");
    assert_eq!(losses[22..], losses[..2], "88 windows are 22 steps");
    assert_eq!(project.series("later", "train.loss"), losses[2..22]);
    project.attempt("bad", "data.start_token=5 data.order=shuffled").expect(2, &["sequential"]);
    project.attempt("bad", "data.start_token=1500").expect(2, &["past the last"]);
}

#[test]
fn bad_token_files_say_where() {
    let project = project();
    let mut raw = project.bytes("ids/train.bin");
    project.write("odd.bin", &raw[..101]);
    project.write("short.bin", &raw[..32]);
    raw[2 * 777 + 1] = 0x7F;
    project.write("large.bin", raw);
    project.halve("ids/train_llmc.bin");
    project.halve("ids/train_i32.npy");
    let mut refusals = Refusals::default();
    for (settings, said) in [
        ("data.path=odd.bin", &["odd.bin has 101 bytes"][..]),
        ("data.path=short.bin", &["16 tokens", "needs 17"]),
        ("data.path=large.bin", &["large.bin: token 777", "vocabulary of 320"]),
        ("data.path=ids/train_llmc.bin", &["its header's 1500"]),
        ("data.path=ids/train_i32.npy", &["its header's 1500"]),
        ("data.path=ids/train_llmc_u32.bin data.dtype=u16", &["an id has 4 bytes"]),
        ("data.path=play.txt", &["not a file of token ids"]),
        (&format!("{LLAMA} model.num_attention_heads=5"), &["must divide"]),
        (GPT2, &["`model.vocab_size` is missing"]),
        (&format!("{GPT2} model.vocab_size=320 data.seq_len=17"), &["made for 16 positions"]),
    ] {
        refusals.attempt(&project, settings, said);
    }
    refusals.assert_snapshot("token_files");
}

#[test]
fn models_from_scratch_learn_text_and_export_their_tokenizer() {
    let project = project();
    for (name, model) in [("gpt2", GPT2), ("llama", LLAMA)] {
        let settings = format!("{model} {TEXT} train.steps=60 eval.every=60 eval.best.minimize=eval.loss");
        project.run(name, &settings);
        let (losses, config) =
            (project.series(name, "eval.loss"), project.json(&format!("{name}/model/config.json")));
        assert_eq!(json!([config["model_type"], config["vocab_size"]]), json!([name, 28]));
        assert!((losses[0] - 28f64.ln()).abs() < 0.1 && losses[1] < losses[0] / 2.0, "{losses:?}");
        assert_near(&[project.metric(name, "eval.loss")], &losses[1..], 1e-6);
        let generated = project
            .command(&format!("generate {name}/model --prompt naïve --max-new-tokens 8 --json"))
            .json();
        assert_eq!(
            [
                generated["prompt_ids"].as_array().unwrap().len(),
                generated["text"].as_str().unwrap().chars().count()
            ],
            [5, 8]
        );
        project.run(&format!("{name}-seed"), &format!("{settings} seed=1 train.steps=0"));
        assert_ne!(project.metric(&format!("{name}-seed"), "eval.loss"), losses[0]);
    }
    project.command("generate gpt2/model --prompt Zoo").expect(2, &["'Z'"]);
    project.write("other.txt", project.text("play.txt").replace('L', "~"));
    project
        .attempt("bad", &format!("{GPT2} {TEXT} data.path=other.txt train.steps=99 --from=gpt2"))
        .expect(2, &["other characters"]);
    std::fs::remove_file(project.path("play.txt")).unwrap();
    std::fs::remove_dir_all(project.path("cache")).unwrap();
    project.command("export gpt2 --out again").expect(0, &[]);
    assert_eq!(project.list("again"), project.list("gpt2/model"));
}

#[test]
fn initial_weights_have_their_stated_spread() {
    let project = project();
    project.run("run", &format!("{GPT2} model.n_embd=64 model.vocab_size=320 train.steps=0"));
    let tensors = project.tensors("run/model/model.safetensors");
    let spread = |name: &str| {
        f64::from(
            tensors[&format!("transformer.{name}")]
                .sqr()
                .unwrap()
                .mean_all()
                .unwrap()
                .to_scalar::<f32>()
                .unwrap(),
        )
        .sqrt()
    };
    let names =
        ["wte.weight", "h.0.attn.c_attn.weight", "h.1.mlp.c_proj.weight", "ln_f.weight", "h.0.mlp.c_fc.bias"];
    assert_near(&names.map(spread), &[0.02, 0.02, 0.01, 1.0, 0.0], 5e-4);
}

#[test]
fn a_gpt2_checkpoint_is_exported_as_it_was_read() {
    let project = project();
    copy(&fixture("models/gpt2"), &project.path("gpt2"));
    project.run("run", "model.source=gpt2 data.kind=random eval=false train.steps=0");
    let (read, written) =
        (project.tensors("gpt2/model.safetensors"), project.tensors("run/model/model.safetensors"));
    assert_eq!(written.len(), read.len() - 2, "all but the masks");
    for (name, tensor) in written {
        let original = &read[name.trim_start_matches("transformer.")];
        assert_eq!(
            (tensor - original).unwrap().abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap(),
            0.0,
            "{name}"
        );
    }
}

#[test]
fn text_in_pieces_gives_the_ids_of_the_whole() {
    let project = project();
    let text = project.text("play.txt").repeat(12) + "\n\n  The end";
    let tokenizer = tokenizers::Tokenizer::from_file(project.path("target/tokenizer.json")).unwrap();
    let bytes = |text: &str| {
        Vec::from_iter(
            tokenizer.encode(text, false).unwrap().get_ids().iter().flat_map(|id| id.to_le_bytes()),
        )
    };
    project.write("long.txt", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    project.write(
        "rows.jsonl",
        [json!({"text": &text[..900]}), json!({"text": ""}), json!({"text": "Last"})]
            .map(|row| row.to_string())
            .join("\n"),
    );
    for (path, expected) in
        [("long.txt", bytes(&text)), ("rows.jsonl", bytes(&format!("{}<|im_end|>Last", &text[..900])))]
    {
        project.run(&format!("{path}-run"), &format!("data.kind=text data.path={path} eval=false"));
        assert!(
            project.bytes(&format!("{}/tokens.bin", project.stage("text").unwrap())) == expected,
            "{path}"
        );
        std::fs::remove_dir_all(project.path("cache")).unwrap();
    }
    project.write("latin1.txt", b"one\ntwo\nna\xefve\n");
    project
        .attempt("bad", "data.kind=text data.path=latin1.txt eval=false")
        .expect(2, &["latin1.txt:3", "UTF-8"]);
    project.write("held.txt", "Line Z".repeat(9));
    project
        .attempt(
            "bad",
            &format!("{GPT2} data.kind=text data.path=play.txt data.tokenizer=char eval.path=held.txt"),
        )
        .expect(2, &["held.txt", "'Z'"]);
    project.attempt("bad", TEXT).expect(2, &["different tokenizers"]);
}

#[test]
fn random_data_is_never_read_twice_and_is_evaluated_afresh() {
    let project = project();
    project.run(
        "run",
        &format!("{LLAMA} model.vocab_size=50 data.kind=random --unset=eval.path train.steps=40"),
    );
    for losses in [project.series("run", "train.loss"), project.series("run", "eval.loss")] {
        assert!(losses.len() >= 2 && losses.iter().all(|loss| (loss - 50f64.ln()).abs() < 0.2), "{losses:?}");
    }
    project.attempt("bad", "data.kind=random").expect(2, &["reads no files"]);
}
