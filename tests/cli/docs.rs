//! The manual's examples, on tiny stand-ins for the models and data that they name, and the manual's links.
//!
//! A TOML block whose first line is `# NAME.toml` is written to that file. Any other TOML block is planned as a layer on
//! the README's `draft.toml`. A shell block after `<!-- run -->` or `<!-- test -->` is run, unless its marker has the
//! option `no-test`. `benches/tools/manual.py` describes the markers, and runs the same pages on the real models.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use regex::Regex;

use crate::support::*;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const SPEECH_MODEL: &str = "openai/whisper-tiny";

/// Patterns and their replacements, which cut the examples' recipes and commands down to the stand-ins' size.
const SMALLER: [(&str, &str); 9] = [
    (r"\b(steps|epochs) = \d+", "steps = 2"),
    (r"\bsteps=\d+", "steps=3"),
    (r"\bstep-\d+", "step-000002"),
    (r"(max.new.tokens[ =]+)\d+", "${1}4"),
    (r"draft_vocab_size = \d+", "draft_vocab_size = 200"),
    (r"\bholdout = \d+(\s)", "holdout = 2${1}"),
    (r"\bseeds = \d+", "seeds = 1"),
    (
        r"(?m)^(\[eval\.speculative\].*\n)(draft_tokens.*\n)?(timed_prompts.*\n)?",
        "${1}${2}timed_prompts = 0\n",
    ),
    (r"(head -n) 480", "${1} 24"),
];

/// A fenced block of a page.
struct Block<'a> {
    language: &'a str,
    text: &'a str,
    /// The line before the block, where its marker stands.
    line_before: &'a str,
}

impl Block<'_> {
    /// The file that a TOML block names on its first line.
    fn file_name(&self) -> Option<&str> {
        let name = self.text.lines().next()?.strip_prefix("# ")?;
        (self.language == "toml" && name.ends_with(".toml")).then_some(name)
    }

    /// The exit code that the commands must give, if the block is marked to be run.
    fn expected_exit_code(&self) -> Option<i32> {
        let marker = self.line_before.strip_prefix("<!--")?;
        let words = Vec::from_iter(marker.split_whitespace());
        if !matches!(words.first(), Some(&"run" | &"test")) || words.contains(&"no-test") {
            return None;
        }
        let code = words.iter().find_map(|word| word.strip_prefix("exit="));
        Some(code.map_or(0, |code| code.parse().unwrap()))
    }

    /// The commands of a shell block, each on one line.
    fn commands(&self) -> Vec<String> {
        if self.language != "sh" {
            return Vec::new();
        }
        let joined = self.text.replace("\\\n", "");
        joined.lines().filter(|line| !line.trim().is_empty()).map(String::from).collect()
    }
}

fn blocks(page: &str) -> Vec<Block<'_>> {
    let parts = Vec::from_iter(page.split("```"));
    let mut blocks = Vec::new();
    for index in (1..parts.len()).step_by(2) {
        let (language, text) = parts[index].split_once('\n').unwrap_or_default();
        let line_before = parts[index - 1].lines().next_back().unwrap_or_default();
        blocks.push(Block { language, text, line_before });
    }
    blocks
}

/// The repository's files that match.
fn files(pattern: &str) -> Vec<PathBuf> {
    let root = glob::Pattern::escape(repository("").to_str().unwrap());
    let found = Vec::from_iter(glob::glob(&format!("{root}{pattern}")).unwrap().map(Result::unwrap));
    assert!(!found.is_empty(), "nothing matches {pattern}");
    found
}

fn pages() -> Vec<PathBuf> {
    ["README.md", "docs/**/*.md", "recipes/README.md", "CHANGELOG.md"].map(files).concat()
}

/// The pages that a reader follows from an empty folder.
fn guides() -> Vec<PathBuf> {
    ["docs/getting-started.md", "docs/guides/*.md"].map(files).concat()
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap()
}

fn smaller(text: &str) -> String {
    let mut text = text.to_owned();
    for (pattern, replacement) in SMALLER {
        text = Regex::new(pattern).unwrap().replace_all(&text, replacement).into_owned();
    }
    text
}

/// A project in which the manual's Hub ids name tiny local models, since a source is a folder if one exists there.
fn project_with_stand_ins() -> Project {
    let project = Project::new();
    let deep = "prune=false train.steps=0 data.holdout=1 --unset=model.trainable \
                model={kind='llama',hidden_size=8,intermediate_size=8,num_hidden_layers=30,num_attention_heads=2,max_position_embeddings=8192}";
    project.run("stand-in", deep);
    copy(&project.path("stand-in/model"), &project.path(MODEL));
    copy(&fixture("whisper/model"), &project.path(SPEECH_MODEL));
    project
}

/// Makes the recipes that `runner new --shipped` has written use the stand-in, and the quickstart small.
fn adapt_shipped_recipes(project: &Project) {
    copy(&project.path(MODEL), &project.path("recipes").join(MODEL));
    let quickstart = smaller(&project.text("recipes/quickstart.toml"));
    project.write("recipes/quickstart.toml", quickstart.replace("[data]\n", "[data]\nlimit = 24\n"));
}

/// Runs a command line in a shell that finds the binary as `runner`.
fn shell(project: &Project, line: &str) -> Outcome {
    let binary_folder = Path::new(env!("CARGO_BIN_EXE_runner")).parent().unwrap();
    let path = format!("{}:{}", binary_folder.display(), std::env::var("PATH").unwrap());
    let mut command = Command::new("sh");
    command.args(["-c", line]).current_dir(project.path("")).env_clear().envs(project.variables.clone());
    command.env("PATH", path).env("RUNNER_CACHE", project.path("cache")).env("HF_HOME", project.path("hub"));
    Outcome::of(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
}

/// Writes a page's named recipes and runs its marked commands. Returns the number of `runner` commands that it ran.
fn follow(project: &Project, page: &Path) -> usize {
    let mut ran = 0;
    for block in blocks(&read(page)) {
        if let Some(name) = block.file_name() {
            project.write(name, smaller(block.text));
        }
        let Some(code) = block.expected_exit_code() else { continue };
        for line in block.commands() {
            // The test provides the files that a page downloads.
            if line.starts_with("curl ") {
                continue;
            }
            let outcome = shell(project, &smaller(&line));
            assert_eq!(outcome.code, Some(code), "{}: {line}\n{}", page.display(), outcome.stderr);
            if line.starts_with("runner new --shipped") {
                adapt_shipped_recipes(project);
            } else if let Some(starter) = line.strip_prefix("runner new ") {
                project.write(starter, smaller(&project.text(starter)));
            }
            if line.starts_with("runner ") {
                ran += 1;
            }
        }
    }
    ran
}

#[test]
fn the_guides_work() {
    for guide in guides() {
        let project = project_with_stand_ins();
        project.write("input.txt", project.text("samples.jsonl") + &read(&repository("LICENSE-APACHE")));
        copy(&fixture("audio/loose"), &project.path("librispeech"));
        // The speech guide looks for a clip by the end of its name.
        shell(&project, "mv librispeech/1.flac librispeech/1-1-0001.flac").expect(0, &[]);
        shell(&project, "tar -czf librispeech.tar.gz librispeech").expect(0, &[]);
        let ran = follow(&project, &guide);
        assert!(ran >= 2, "{} ran only {ran} commands", guide.display());
    }
}

#[test]
fn the_other_examples_work() {
    let project = project_with_stand_ins();
    let prompts = String::from_iter((0..40).map(|n| format!("{{\"prompt\": \"What is {n}?\"}}\n")));
    project.write("prompts.jsonl", &prompts);
    let readme = repository("README.md");
    follow(&project, &readme);

    if !project.path("recipes").exists() {
        project.command("new --shipped").expect(0, &[]);
        adapt_shipped_recipes(&project);
    }
    project.write("recipes/dialogues.jsonl", &prompts);
    project.write("recipes/gsm8k.jsonl", &prompts);
    project.write("recipes/test_prompts.jsonl", r#"{"prompt": "Why?"}"#);
    project.write("recipes/piqa.jsonl", r#"{"goal": "a", "sol1": "b", "sol2": "c", "label": 0}"#);

    let guides = guides();
    for page in pages() {
        if page != readme && !guides.contains(&page) {
            follow(&project, &page);
        }
        for block in blocks(&read(&page)) {
            if block.language != "toml" || block.file_name().is_some() {
                continue;
            }
            let parent = if block.text.contains("extends =") { "" } else { "extends = '../draft.toml'\n" };
            project.write("recipes/example.toml", format!("{parent}{}", block.text));
            let outcome = project.command("plan recipes/example.toml");
            assert_eq!(outcome.code, Some(0), "{}:\n{}\n{}", page.display(), block.text, outcome.stderr);
        }
    }
}

#[test]
fn every_recipe_that_the_manual_names_exists() {
    let recipe = Regex::new(r"(?m)(?:^|[\s`])(recipes/[a-z0-9_/]+\.toml)").unwrap();
    // The changelog also names recipes of earlier releases.
    for page in pages().into_iter().filter(|page| !page.ends_with("CHANGELOG.md")) {
        for found in recipe.captures_iter(&read(&page)) {
            assert!(repository(&found[1]).exists(), "{} names {}", page.display(), &found[1]);
        }
    }
}

#[test]
fn each_compiled_example_is_quoted_whole() {
    let page = read(&repository("docs/contributing/extending.md"));
    // A block inside a list is indented.
    let lines = |text: &str| Vec::from_iter(text.trim().lines().map(|line| line.trim().to_owned()));
    let quoted = Vec::from_iter(blocks(&page).iter().map(|block| lines(block.text)));
    for example in files("docs/examples/*") {
        assert!(
            quoted.contains(&lines(&read(&example))),
            "extending.md does not quote {}",
            example.display()
        );
    }
}

/// A page without its fenced blocks.
fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> BTreeSet<String> {
    let mut anchors = BTreeSet::new();
    for line in prose(page).lines() {
        let Some((hashes, heading)) = line.split_once(' ') else { continue };
        if hashes.is_empty() || hashes.chars().any(|character| character != '#') {
            continue;
        }
        let mut slug = heading.trim().to_lowercase().replace(' ', "-");
        slug.retain(|character| character.is_alphanumeric() || "-_".contains(character));
        // A repeated heading gets a number.
        let mut anchor = slug.clone();
        let mut repeats = 0;
        while anchors.contains(&anchor) {
            repeats += 1;
            anchor = format!("{slug}-{repeats}");
        }
        anchors.insert(anchor);
    }
    anchors
}

/// The file and the anchor, which may be empty, of each link and image of a page that points into the repository.
fn links(page: &Path) -> Vec<(PathBuf, String)> {
    let link = Regex::new(r##"(?:\]\(|<img [^>]*?src=")([^\s:#)"]*)(?:#([^\s)"]*))?[)"]"##).unwrap();
    let mut links = Vec::new();
    for found in link.captures_iter(&prose(page)) {
        let file = if found[1].is_empty() { page.to_owned() } else { page.parent().unwrap().join(&found[1]) };
        let anchor = found.get(2).map_or("", |anchor| anchor.as_str());
        links.push((file, anchor.to_owned()));
    }
    links
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let mut broken = Vec::new();
    for page in pages() {
        for (file, anchor) in links(&page) {
            if !file.exists() {
                broken.push(format!("{} links to {}", page.display(), file.display()));
            } else if !anchor.is_empty() && !anchors(&file).contains(&anchor) {
                broken.push(format!("{} links to {}#{anchor}", page.display(), file.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}

#[test]
fn the_index_links_every_page() {
    let index = repository("docs/README.md");
    let linked =
        BTreeSet::from_iter(links(&index).into_iter().filter_map(|(file, _)| file.canonicalize().ok()));
    for page in files("docs/**/*.md") {
        let is_linked = linked.contains(&page.canonicalize().unwrap());
        assert!(page == index || is_linked, "docs/README.md does not link to {}", page.display());
    }
}
