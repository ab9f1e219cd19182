//! Memory does not grow with what can be read in pieces, and `plan` knows how much there will be.

use serde_json::json;

use crate::support::*;

const MB: f64 = 1e6;

fn capped(mut project: Project) -> Project {
    project.variables.push(("RAYON_NUM_THREADS", "2".into()));
    project.under("ulimit -v 4000000; ulimit -t 60");
    project
}

/// A run fails here if it needs many times the memory that it should. The benchmarks have the exact amounts.
#[track_caller]
fn runs_within(project: &Project, run: &str, settings: &str, bytes: f64) {
    project.run(run, settings);
    let peak = project.json(&format!("{run}/summary.json"))["metrics"]["perf.peak_memory_bytes"].as_f64();
    assert!(peak.is_none_or(|peak| peak < bytes), "{run} took {peak:?} bytes");
}

#[test]
fn long_rows_are_read_a_few_at_a_time() {
    let project = capped(Project::scratch(""));
    project.write("rows.jsonl", row(&noise(0, 8192, 50), 1).repeat(600));
    runs_within(&project, "run", "data.seq_len=8", 200.0 * MB);
}

#[test]
#[ignore = "slow"]
fn slow_a_long_document_is_tokenized_in_pieces() {
    let project = capped(Project::new());
    let text = "The answer is four and the station is near. ".repeat(230_000);
    project.write("long.jsonl", json!({ "text": text, "prompt": "Say it" }).to_string());
    project.write("long.txt", &text);
    runs_within(&project, "row", "data={kind='text',path='long.jsonl'}", 400.0 * MB);
    project.run("file", "data={kind='text',path='long.txt'}");
    project.assert_same_run("row", "file");
    let chat = "data={kind='chat',path='long.jsonl',prompt_column='prompt',response_column='text'}";
    runs_within(&project, "answer", chat, 600.0 * MB);
}

#[test]
fn an_unused_parquet_column_is_not_decoded() {
    let project = Project::new();
    let schema = "message rows { required binary unused; required binary text (UTF8); }";
    let schema = parquet::schema::parser::parse_message_type(schema).unwrap();
    let mut file =
        parquet::file::writer::SerializedFileWriter::new(Vec::new(), schema.into(), Default::default())
            .unwrap();
    let mut group = file.next_row_group().unwrap();
    for cell in ["unused".to_owned(), "The answer is four. ".repeat(40)] {
        let mut column = group.next_column().unwrap().unwrap();
        column
            .typed::<parquet::data_type::ByteArrayType>()
            .write_batch(&[cell.as_str().into()], None, None)
            .unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    // The first column's pages follow the magic number.
    let mut bytes = file.into_inner().unwrap();
    bytes[4..20].fill(0xFF);
    project.write("rows.parquet", bytes);
    project.run("run", "data={kind='text',path='rows.parquet'}");
    project
        .attempt("bad", "data={kind='text',path='rows.parquet',text_column='txet'}")
        .expect(2, &["`text`"]);
}

#[test]
fn only_the_answers_within_seq_len_are_searched_for() {
    let project = capped(Project::new());
    for turns in [40, 4000] {
        let message = |turn: usize| json!({ "role": (["user", "assistant"][turn % 2]), "content": format!("four {turn}") });
        let row = json!({ "messages": Vec::from_iter((0..turns).map(message)) });
        project.write(&format!("{turns}.jsonl"), row.to_string());
        project
            .run(&format!("run{turns}"), &format!("data={{kind='chat',path='{turns}.jsonl',seq_len=128}}"));
    }
    project.assert_same_run("run40", "run4000");
    project
        .attempt("bad", "data={kind='chat',path='4000.jsonl',seq_len=999999}")
        .expect(2, &["limit of 512"]);
}

#[test]
fn templates_and_json_files_are_held_to_their_limits() {
    let project = capped(Project::new());
    project.write(
        "chat.jsonl",
        r#"{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}"#,
    );
    let start = "{% set ns = namespace(a='x') %}";
    for (template, said) in [
        ("{% set ns.a = ns %}{{ ns }}".to_owned(), "contains itself"),
        ("{% set ns.a = {'k': [ns]} -%}{{ ns }}".into(), "contains itself"),
        ("{% for _ in range(99999) %}{% set ns.a = [ns.a] %}{% endfor %}{{ ns.a }}".into(), "limit of 128"),
        ("{% set a = [a] %}".repeat(50_000), "limit of 128"),
        (
            "{% for _ in range(60) %}{% set ns.a = ns.a ~ ns.a %}{% endfor %}".into(),
            "instructions and memory",
        ),
        (
            "{% for _ in range(60) %}{% set ns.a = [ns.a, ns.a] %}{% endfor %}{{ ns.a }}".into(),
            "instructions and memory",
        ),
    ] {
        project.write("target/chat_template.jinja", format!("{start}{template}"));
        project.attempt("run", "data={kind='chat',path='chat.jsonl'}").expect(2, &["chat template", said]);
    }
    let zeros = format!("[{}0]", "0,".repeat(5_000_000));
    project.write("zeros.jsonl", format!("{{\"input_ids\": {zeros}}}"));
    project.attempt("run", "data.path=zeros.jsonl").expect(2, &["zeros.jsonl", "limit of 4,000,000 values"]);
    let tokenizer =
        std::fs::File::options().append(true).open(project.path("target/tokenizer.json")).unwrap();
    tokenizer.set_len(257 << 20).unwrap();
    project.command("generate target --prompt a").expect(2, &["tokenizer.json", "limit of 256 MiB"]);
    project.write("target/config.json", zeros);
    project.attempt("run", "").expect(2, &["config.json", "limit of 4,000,000 values"]);
}

#[test]
#[ignore = "slow"]
fn slow_accumulating_and_sampling_stay_within_the_plan() {
    let project = capped(Project::scratch(""));
    let narrow = "model={hidden_size=2,intermediate_size=2,num_attention_heads=1}";
    let many = format!(
        "{narrow} --unset=data.path data={{kind='random',seq_len=64}} train={{steps=1,batch_size=1,accumulate=100000}}"
    );
    runs_within(&project, "many", &many, 150.0 * MB);

    project.run("wide", &format!("{narrow} model.vocab_size=151936 train.steps=0"));
    project.write("rows.jsonl", noise_rows(0..70));
    let decoding = "model={kind='pretrained'} target.source=wide/model train.steps=0 data.holdout=64 \
                    eval.speculative={temperature=1,draft_tokens=15,max_new_tokens=4,timed_prompts=0}";
    runs_within(&project, "sampled", decoding, 600.0 * MB);
}

#[test]
fn what_cannot_fit_is_refused_and_a_guess_is_marked() {
    let project = capped(Project::new());
    let random = "data.holdout=2 eval.order=random";
    project.attempt("run", &format!("{random} eval.batch_size=4294967297")).expect(2, &["eval.batch_size"]);
    project
        .attempt("run", "train.batch_size=1000000 train.accumulate=1000000")
        .expect(2, &["limit of 10,000,000"]);
    let estimate = project.plan("data.seq_len=8192")["estimate"].take();
    assert!(
        estimate["memory_bound_bytes"].as_f64().unwrap() > 2.0 * estimate["memory_bytes"].as_f64().unwrap()
    );
    assert!(project.command("plan recipe.toml").stdout.contains("a guess; up to"));
    // Only its rows show that this one is too large.
    project.write("samples.jsonl", row(&vec![1; 200_000], 1));
    project.attempt("run", "data.seq_len=200000 train.batch_size=10000").expect(2, &["of memory", "--force"]);
}
