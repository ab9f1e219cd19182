//! The manual's examples, on a tiny stand-in for the model that they name.
//!
//! A TOML block that begins with `# NAME.toml` is that file, and is run. Any other is planned, as a layer on the
//! README's recipe. The `runner` lines of a shell block after `<!-- run -->` are run; in the others, the recipes must exist.

use std::fs;
use std::path::PathBuf;

use crate::support::*;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Each block's language and text, and whether it is marked to be run.
fn blocks(page: &str) -> Vec<(&str, &str, bool)> {
    let parts = Vec::from_iter(page.split("```"));
    let each = parts
        .chunks_exact(2)
        .filter_map(|pair| Some((pair[1].split_once('\n')?, pair[0].ends_with("<!-- run -->\n"))));
    each.map(|((language, text), marked)| (language, text, marked)).collect()
}

/// The repository's files that match.
fn files(pattern: &str) -> Vec<PathBuf> {
    let root = glob::Pattern::escape(repository("").to_str().unwrap());
    let found = Vec::from_iter(glob::glob(&format!("{root}{pattern}")).unwrap().map(Result::unwrap));
    assert!(!found.is_empty(), "nothing matches {pattern}");
    found
}

fn pages() -> Vec<PathBuf> {
    ["README.md", "docs/**/*.md", "CHANGELOG.md"].map(files).concat()
}

#[test]
fn the_examples_work() {
    let mut project = Project::new();
    project.command("new --shipped").expect(0, &[]);
    let deep = "prune=false train.steps=0 data.holdout=1 --unset=model.trainable \
                model={kind='llama',hidden_size=8,intermediate_size=8,num_hidden_layers=30,num_attention_heads=2,max_position_embeddings=8192}";
    project.run("stand-in", deep);
    // A source is a folder if one exists there.
    for place in [MODEL.into(), format!("recipes/{MODEL}")] {
        copy(&project.path("stand-in/model"), &project.path(&place));
    }
    project.write(
        "prompts.jsonl",
        String::from_iter((0..40).map(|n| format!("{{\"prompt\": \"What is {n}?\"}}\n"))),
    );
    project.variables.extend(
        [("RUNNER__TRAIN__STEPS", "2"), ("RUNNER__DATA__MAX_NEW_TOKENS", "4")]
            .map(|(name, value)| (name, value.into())),
    );
    project.variables.push(("RUNNER__DATA__LIMIT", "40".into()));

    for source in ["dialogues", "gsm8k"] {
        project.write(&format!("recipes/{source}.jsonl"), project.text("prompts.jsonl"));
    }

    project.write("recipes/test_prompts.jsonl", r#"{"prompt": "Why?"}"#);
    project.write("recipes/piqa.jsonl", r#"{"goal": "a", "sol1": "b", "sol2": "c", "label": 0}"#);

    let mut ran = 0;
    for path in pages() {
        let page = fs::read_to_string(path).unwrap();
        for (language, text, marked) in blocks(&page) {
            if let Some(name) = text
                .lines()
                .next()
                .and_then(|line| line.strip_prefix("# "))
                .filter(|name| name.ends_with(".toml"))
            {
                // The stand-in has few tokens.
                project.write(name, text.replace("draft_vocab_size = 2048", "draft_vocab_size = 200"));
            } else if language == "toml" {
                let parent = if text.contains("extends =") { "" } else { "extends = '../draft.toml'\n" };
                project.write("recipes/example.toml", format!("{parent}{text}"));
                project.command("plan recipes/example.toml").expect(0, &[]);
            }
            let commands = text.replace("\\\n", "");
            for line in
                commands.lines().filter(|_| language == "sh").filter_map(|line| line.strip_prefix("runner "))
            {
                let words = shlex::split(line).unwrap();
                assert!(
                    words
                        .iter()
                        .filter(|word| word.starts_with("recipes/"))
                        .all(|recipe| project.path(recipe).exists()),
                    "{line}"
                );
                if marked {
                    Outcome::of(project.spawn_words(&words)).expect(0, &[]);
                    ran += 1;
                }
            }
        }
    }
    assert!(ran >= 7, "{ran}");
}

#[test]
fn each_compiled_example_is_quoted_whole() {
    let page = fs::read_to_string(repository("docs/contributing/extending.md")).unwrap();
    // A block inside a list is indented.
    let lines = |text: &str| Vec::from_iter(text.trim().lines().map(|line| line.trim().to_owned()));
    let quoted = Vec::from_iter(blocks(&page).into_iter().map(|(_, text, _)| lines(text)));
    for example in files("docs/examples/*") {
        let text = fs::read_to_string(&example).unwrap();
        assert!(
            quoted.contains(&lines(&text)),
            "docs/contributing/extending.md does not quote {}",
            example.display()
        );
    }
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let link = regex::Regex::new(r"\]\(([^):#]+)[)#]").unwrap();
    for page in pages() {
        for found in link.captures_iter(&fs::read_to_string(&page).unwrap()) {
            assert!(page.with_file_name(&found[1]).exists(), "{} links to {}", page.display(), &found[1]);
        }
    }
}
