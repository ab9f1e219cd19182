//! Whole error messages, held to the files in `snapshots/`. After a change that is meant, run the test with
//! `INSTA_UPDATE=always` and read the difference.

use crate::support::{Outcome, Project};

#[derive(Default)]
pub struct Refusals(String);

impl Refusals {
    /// Keeps the error that `input` caused, without the project's temporary path or the progress before it.
    #[track_caller]
    pub fn add(&mut self, project: &Project, input: &str, outcome: Outcome) {
        let lines = outcome.stderr.lines().skip_while(|line| !line.starts_with("error"));
        let mut message = Vec::from_iter(lines).join("\n");
        assert!(!message.is_empty(), "{input} gave no error: {outcome:?}");
        for folder in [project.path("").canonicalize().unwrap(), project.path("")] {
            message = message.replace(folder.to_str().unwrap().trim_end_matches('/'), "[project]");
        }
        self.0 += &format!("### {input}\n{message}\n\n");
    }

    /// Runs `recipe.toml` with these settings, which must be refused with each of `phrases`.
    #[track_caller]
    pub fn attempt(&mut self, project: &Project, settings: &str, phrases: &[&str]) {
        self.add(project, settings, project.attempt("refused", settings).expect(2, phrases));
        assert!(!project.path("refused").exists(), "{settings} left a folder behind");
    }

    /// The same for any other command.
    #[track_caller]
    pub fn command(&mut self, project: &Project, arguments: &str, phrases: &[&str]) {
        self.add(project, arguments, project.command(arguments).expect(2, phrases));
    }

    pub fn assert_snapshot(self, name: &str) {
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(name, self.0);
        });
    }
}
