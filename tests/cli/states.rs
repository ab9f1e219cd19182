//! The target's hidden states, stored or live.

use crate::support::*;

const EAGLE3: &str = "prune=false model.trainable=['*'] model={kind='eagle3',depth=3,target_layers=[0,1,2]}";
const PROMPTS: &str =
    "data={kind='prompts',path='prompts.jsonl',max_new_tokens=9,holdout=4} eval.speculative.timed_prompts=0";

fn project() -> Project {
    let project = Project::new();
    let prompts = (0..80).map(|number| format!("{{\"prompt\": \"What is {}?\"}}\n", number * 37));
    project.write("prompts.jsonl", String::from_iter(prompts));
    project
}

fn folders(project: &Project) -> Vec<String> {
    let all = project.list("cache/stages").into_iter().map(|name| format!("cache/stages/{name}"));
    all.filter(|folder| folder.contains("states-") && project.path(folder).join("state.json").exists())
        .collect()
}

fn choice(project: &Project, run: &str) -> String {
    project.json(&format!("{run}/lock.json"))["states"].as_str().unwrap().into()
}

#[track_caller]
fn assert_equals_live(project: &Project, name: &str, settings: &str) {
    let [stored, live] = ["stored", "live"].map(|mode| {
        let run = format!("{name}-{mode}");
        let outcome = project.run(&run, &format!("{settings} target.states={mode}"));
        assert_eq!(choice(project, &run), mode);
        (run, outcome.stderr)
    });
    project.assert_same_run(&stored.0, &live.0);
    assert_eq!(
        project.json(&format!("{}/lock.json", stored.0))["id"],
        project.json(&format!("{}/lock.json", live.0))["id"]
    );
    assert!(!stored.1.contains("damaged"), "{}", stored.1);
}

#[test]
fn every_kind_of_draft_and_of_data_trains_on_the_same_bits() {
    let project = project();
    copy(&fixture("whisper/model"), &project.path("whisper"));
    copy(&repository("recipes/data/voxtral_smoke"), &project.path("smoke"));
    copy(&fixture("fractus/shard.npy"), &project.path("shard.npy"));
    let own = "prune=false model.trainable=['*']";
    let clips = "prune={keep=1} data={kind='audio',path='smoke/clips',max_new_tokens=4,seq_len=512,limit=4} loss.kl={}";
    let cases = [
        "loss.kl={} data.holdout=4 train.scheduled_sampling={mode='replace',token_fraction=0.5}".into(),
        format!("{EAGLE3} loss.kl={{}} model.draft_vocab_size=200 train.precision=bf16"),
        format!(
            "{own} model={{kind='dflash',num_hidden_layers=1,block_size=4,anchors=3,target_layers=[0,2]}} {PROMPTS}"
        ),
        format!(
            "{own} model={{kind='eagle_lite',chain=3,anchors=4,window=3,window_rank=4}} loss.feature={{}} {PROMPTS}"
        ),
        format!("{EAGLE3} data={{kind='tokens',path='shard.npy',seq_len=8,holdout=21,order='shuffled'}}"),
        format!(
            "{EAGLE3} --unset=data.path data.mix=[{{path='samples.jsonl'}},{{kind='prompts',path='prompts.jsonl',max_new_tokens=3}}]"
        ),
        format!("target.source=whisper {clips} data.seq_len=24"),
        format!("target.source=smoke/model {clips}"),
    ];
    for (number, settings) in cases.iter().enumerate() {
        assert_equals_live(&project, &format!("case{number}"), &format!("train.steps=4 {settings}"));
    }
}

#[test]
fn labelling_gives_the_states_and_later_runs_share_those_that_they_read() {
    let project = project();
    assert_equals_live(&project, "first", &format!("{EAGLE3} {PROMPTS}"));
    assert_eq!(folders(&project).len(), 3);
    // A pass of the target over the answers writes the same bytes.
    let files =
        || Vec::from_iter(folders(&project).iter().map(|own| project.bytes(&format!("{own}/states.bin"))));
    let of_labelling = files();
    folders(&project).iter().for_each(|folder| project.remove(folder));
    project.run("again", &format!("{EAGLE3} {PROMPTS} target.states=stored"));
    assert!(files() == of_labelling);

    assert_equals_live(
        &project,
        "more",
        &format!("{EAGLE3} {PROMPTS} loss.kl={{}} model.target_layers=[0,1,3]"),
    );
    assert_eq!(folders(&project).len(), 5);
    project.run("auto", &format!("{EAGLE3} {PROMPTS} seed=1 data.holdout=8"));
    assert_eq!((choice(&project, "auto").as_str(), folders(&project).len()), ("stored", 5));

    project.command("clean . --yes").expect(0, &[]);
    assert!(folders(&project).is_empty() && project.stage("answer").is_some());
}

#[test]
fn the_acceptance_on_cached_answers_is_that_of_real_decoding() {
    let project = project();
    project.run(
        "run",
        &format!("{EAGLE3} {PROMPTS} target.states=stored train.steps=60 optimizer.adamw.lr=2e-2"),
    );
    assert!(project.metric("run", "eval.acceptance_length") > 1.05);
    // With rounded states, the evaluation has the target decode.
    project.run(
        "decoded",
        &format!("{EAGLE3} {PROMPTS} model.init=run/model train.steps=0 target.states_dtype=bf16"),
    );
    for metric in ["eval.acceptance_length", "eval.slot_02.acceptance", "eval.answers_cut"] {
        assert_eq!(project.metric("run", metric), project.metric("decoded", metric), "{metric}");
    }
}

#[test]
fn greedy_answers_spare_the_targets_whole_head_and_change_no_bit() {
    let project = project();
    let data = "data={kind='prompts',path='prompts.jsonl',max_new_tokens=9}";
    let line = |own: &serde_json::Value| {
        format!("{{\"input_ids\": {}, \"loss_mask\": {}}}\n", own["ids"], own["loss_mask"])
    };
    project.write("answers.jsonl", String::from_iter(project.samples(data).iter().map(line)));
    // Some labels lie outside so small a vocabulary.
    let draft = format!(
        "{EAGLE3} model.draft_vocab_size=12 loss={{kl={{}},cross_entropy={{target_label_fraction=0.5}}}}"
    );
    let said = project.run("known", &format!("{draft} {data}")).stderr;
    assert!(said.contains("covers") && !said.contains("100.0%"), "{said}");
    project.run("unknown", &format!("{draft} data.path=answers.jsonl"));
    project.assert_same_run("known", "unknown");
}

#[test]
fn plan_gives_their_size_and_bf16_halves_it_under_another_id() {
    let project = project();
    project.command("data recipe.toml").expect(0, &[]);
    let samples = project.samples("");
    let read =
        |own: &serde_json::Value| numbers(&own["loss_mask"]).iter().rposition(|&on| on == 1.0).unwrap();
    let bytes = 3 * 32 * 4 * samples.iter().map(read).sum::<usize>();
    let disk = |settings: &str| {
        project.plan(&format!("{EAGLE3} {settings}"))["estimate"]["disk_bytes"].as_f64().unwrap()
    };
    let foreseen = disk("target.states=stored") - disk("target.states=live");
    assert!((1.0..1.2).contains(&(foreseen / bytes as f64)), "{foreseen} for {bytes}");
    assert!(folders(&project).is_empty());

    let written = || {
        folders(&project).iter().map(|own| project.bytes(&format!("{own}/states.bin")).len()).sum::<usize>()
    };
    assert_equals_live(&project, "bf16", &format!("{EAGLE3} target.states_dtype=bf16"));
    assert_eq!(written(), bytes / 2);
    assert_equals_live(&project, "f32", EAGLE3);
    assert_eq!(written(), bytes / 2 + bytes);
    assert_ne!(project.json("bf16-live/lock.json")["id"], project.json("f32-live/lock.json")["id"]);
    assert_ne!(project.series("bf16-live", "train.loss"), project.series("f32-live", "train.loss"));
}

#[test]
fn auto_stores_only_where_that_saves_time_and_a_resume_keeps_its_choice() {
    let project = project();
    let detail = |settings: &str| {
        let plan = project.plan(&format!("{EAGLE3} {settings}"));
        let node =
            plan["nodes"].as_array().unwrap().iter().find(|node| node["name"] == "target states").cloned();
        node.unwrap()["detail"].as_str().unwrap().to_owned()
    };
    assert!(detail("").starts_with("live, since storing them would save no time"));
    assert!(detail("train.steps=1000000 train.checkpoint_every=1000000").starts_with("stored, "));
    let settings = format!("{EAGLE3} train.checkpoint_every=5");
    project.run("live", &settings);
    project.run("stored", &format!("{settings} target.states=stored"));
    for mode in ["live", "stored"] {
        let resumed = &format!("{mode}-again");
        project.copy_as_stopped_before(mode, resumed, 10);
        if mode == "stored" {
            folders(&project).iter().for_each(|folder| project.remove(folder));
        }
        project.attempt(resumed, &settings).expect(0, &["resuming from step 5"]);
        assert_eq!(choice(&project, resumed), mode);
        project.assert_same_run(mode, resumed);
    }
    project
        .attempt(
            "random",
            &format!("{EAGLE3} data={{kind='random',seq_len=8}} --unset=data.path target.states=stored"),
        )
        .expect(2, &["never repeat", "target.states"]);
}

#[test]
fn damaged_or_half_written_states_change_no_result() {
    let project = project();
    let settings = format!("{EAGLE3} target.states=stored");
    project.run("whole", &settings);
    let folder = folders(&project).remove(0);
    let (file, state) = (format!("{folder}/states.bin"), format!("{folder}/state.json"));
    let sound = project.bytes(&file);

    project
        .write(&file, Vec::from_iter(sound.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == 700))));
    project.attempt("flipped", &settings).expect(0, &["are damaged"]);
    project.assert_same_run("whole", "flipped");
    project.run("mended", &settings);
    assert!(project.bytes(&file) == sound);

    project.halve(&file);
    project.run("halved", &settings);
    project.assert_same_run("whole", "halved");

    let index = project.bytes(&format!("{folder}/index.bin"));
    let end = u64::from_le_bytes(index[32..40].try_into().unwrap());
    project
        .write(&state, format!("{{\"format\": 1, \"complete\": false, \"samples\": 3, \"bytes\": {end}}}"));
    project.run("resumed", &settings);
    assert!(project.bytes(&file) == sound && project.json(&state)["complete"] == true);
}

#[test]
fn a_full_disk_loses_nothing() {
    let (whole, mut full) = (project(), project());
    // The states of 80 samples are the only file above this limit.
    let settings = format!("{EAGLE3} {PROMPTS} data.max_new_tokens=40 train.checkpoint_every=5");
    let limit = "trap '' XFSZ; ulimit -f 500";
    whole.run("run", &format!("{settings} target.states=stored"));
    full.under(limit)
        .attempt("run", &format!("{settings} target.states=stored"))
        .expect(1, &["cannot write", "live"]);
    full.under("").run("run", &format!("{settings} target.states=stored"));
    assert_eq!(full.log("run"), whole.log("run"));

    // A run that may choose goes on without them, and leaves their space free.
    full.copy_as_stopped_before("run", "resumed", 10);
    folders(&full).iter().for_each(|folder| full.remove(folder));
    full.under(limit).attempt("resumed", &settings).expect(0, &["it runs in every step"]);
    assert_eq!((choice(&full, "resumed").as_str(), folders(&full).len()), ("live", 0));
    assert_eq!(full.log("resumed"), whole.log("run"));
}
