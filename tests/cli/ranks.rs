//! One model over several real MPI ranks.

use crate::support::*;

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_train_several_copies() {
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let mut project = Project::new();
        project.variables.push((variable, "4".into()));
        project.attempt("run", "").expect(2, &["launched as 4 ranks", "--features mpi"]);
        assert!(!project.path("run").exists());
    }
}

#[cfg(feature = "mpi")]
mod over_mpi {
    use std::fs;
    use std::process::Command;

    use super::*;

    const DFLASH: &str = "prune=false model.trainable=['*'] model={kind='dflash',num_hidden_layers=2,block_size=4,anchors=5,target_layers=[0,2]} loss.kl={}";
    const EVALUATED: &str = "data.holdout=5 eval={batch_size=1,every=4,best={minimize='eval.loss'},speculative={max_new_tokens=6,timed_prompts=1}}";

    fn on(project: &mut Project, ranks: usize) -> &Project {
        let flags = "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca btl self,vader";
        project.launcher = if ranks > 1 { format!("mpirun {flags} -n {ranks}") } else { String::new() };
        project
    }

    /// The samples have unequal numbers of labels.
    fn agrees_on_any_count(settings: &str, tolerance: f64) {
        let mut project = Project::new();
        for ranks in [1, 2, 4] {
            let run = format!("on{ranks}");
            let outcome = on(&mut project, ranks)
                .run(&run, &format!("{settings} {EVALUATED} train.batch_size={}", 4 / ranks));
            assert_eq!(outcome.stdout.matches("finished after 10 steps").count(), 1);
            assert_eq!(project.json(&format!("{run}/lock.json"))["id"], project.json("on1/lock.json")["id"]);
            for metric in ["train.loss", "train.tokens", "eval.loss", "eval.acceptance_length"] {
                assert_near(&project.series(&run, metric), &project.series("on1", metric), tolerance);
            }
        }
    }

    #[test]
    fn a_pruned_draft() {
        agrees_on_any_count("data.drop_last=false", 1e-5);
    }

    #[test]
    fn dflash() {
        agrees_on_any_count(DFLASH, 1e-5);
    }

    #[test]
    fn dspark() {
        agrees_on_any_count(
            &format!(
                "{DFLASH} model={{kind='dspark',markov_rank=4,slot_weighting='dpace'}} loss.confidence={{}}"
            ),
            1e-5,
        );
    }

    #[test]
    fn stored_states() {
        let mut project = Project::new();
        let settings = format!("{DFLASH} {EVALUATED} train.batch_size=2");
        on(&mut project, 2).run("stored", &format!("{settings} target.states=stored"));
        project.run("live", &format!("{settings} target.states=live"));
        project.assert_same_run("stored", "live");
        assert!(project.stage("states").is_some());
    }

    #[test]
    fn tasks_and_samples() {
        let mut project = crate::tasks::with_rows(&format!("{RECIPE}{}", crate::tasks::QUIZ));
        for ranks in [2, 1] {
            on(&mut project, ranks)
                .run(&format!("on{ranks}"), "train.steps=0 eval.samples.prompts=['a','b','c']");
        }
        for file in ["tasks/quiz.jsonl", "samples/step-000000.json"] {
            assert_eq!(project.text(&format!("on1/{file}")), project.text(&format!("on2/{file}")));
        }
    }

    #[test]
    fn muon() {
        agrees_on_any_count("optimizer.muon.lr=0.01 train.ema.decay=0.9", 1e-5);
    }

    #[test]
    fn a_mixture() {
        let mut project = crate::mixtures::project("");
        for ranks in [1, 2] {
            on(&mut project, ranks).run(&format!("on{ranks}"), &format!("train.batch_size={}", 4 / ranks));
        }
        for metric in ["train.loss", "train.tokens", "eval.prose.loss"] {
            assert_near(&project.series("on2", metric), &project.series("on1", metric), 1e-5);
        }
    }

    #[test]
    fn labelling_is_split_and_gives_the_same_labels() {
        let prompts =
            (0..9).map(|number| format!("{{\"prompt\": \"{}\"}}\n", "tell me more ".repeat(number + 1)));
        let prompts = String::from_iter(prompts);
        let voxtral = "target.source=speech/model prune.keep=1 data={kind='audio',path='speech/clips',max_new_tokens=4,seq_len=1024}";
        for (settings, stage, file) in [
            ("data={kind='prompts',path='prompts.jsonl',max_new_tokens=8}", "answer", "tokens.bin"),
            (voxtral, "transcribe", "receipt-000000.json"),
        ] {
            let [alone, together] = [1, 2].map(|ranks| {
                let mut project = Project::new();
                project.write("prompts.jsonl", &prompts);
                copy(&repository("recipes/data/voxtral_smoke"), &project.path("speech"));
                on(&mut project, ranks)
                    .run("run", &format!("{settings} train.steps=2 train.batch_size={}", 2 / ranks));
                project.bytes(&format!("{}/{file}", project.stage(stage).unwrap()))
            });
            assert!(alone == together, "{stage}");
        }
    }

    /// Sends a signal to the last rank, once the run has logged so many lines.
    fn interrupt(project: &Project, run: &str, settings: &str, lines: usize, name: &str) -> Outcome {
        let mut child = project.start(run, settings);
        wait_for(&mut child, || project.logged_lines(run) >= lines);
        let pkill = Command::new("pkill")
            .args([&format!("-{name}"), "--newest", "--parent", &child.id().to_string()])
            .status();
        assert!(pkill.unwrap().success());
        Outcome::of(child)
    }

    #[test]
    fn a_killed_rank_ends_the_job_and_it_resumes_on_the_same_or_another_count() {
        let (mut project, long) =
            (Project::new(), "train.steps=400 train.checkpoint_every=5 optimizer.adamw.lr=1e-4");
        let halves = format!("{long} train.batch_size=2");
        on(&mut project, 2).run("whole", &halves);
        assert_ne!(interrupt(&project, "killed", &halves, 12, "KILL").code, Some(0));
        copy(&project.path("killed"), &project.path("moved"));
        interrupt(&project, "killed", &halves, 40, "USR1")
            .expect(138, &["resuming from step", "stopped by SIGUSR1"]);
        assert_eq!(project.json("killed/summary.json")["status"], "interrupted");
        project.attempt("killed", &halves).expect(0, &["resuming from step"]);
        project.assert_same_run("whole", "killed");

        on(&mut project, 4)
            .attempt("moved", &halves)
            .expect(2, &["on 2 ranks rather than 4", "`batch_size` × `accumulate` × ranks"]);
        project
            .attempt("moved", &format!("{long} train.batch_size=1"))
            .expect(0, &["resuming from step", "ranks was 2 and is 4"]);
        assert_near(&project.series("moved", "train.loss"), &project.series("whole", "train.loss"), 1e-5);
        assert!(
            on(&mut project, 1).command("reproduce whole").expect(0, &[]).stdout.contains("within tolerance")
        );
    }

    #[test]
    fn a_carried_state_resumes_exactly_and_only_on_its_own_count() {
        let mut project = Project::new();
        copy(&fixture("fractus"), &project.path(""));
        project.write("recipe.toml", crate::fractus::GOLDEN);
        let settings = "data.order=streams data.holdout=3 train.batch_size=2 train.checkpoint_every=3 \
                        train.scheduled_sampling={mode='second_pass',batch_fraction=0.5}";
        on(&mut project, 2).run("whole", settings);
        copy(&project.path("whole"), &project.path("resumed"));
        fs::remove_file(project.path("resumed/summary.json")).unwrap();
        fs::remove_dir_all(project.path("resumed/checkpoints/step-000006")).unwrap();
        on(&mut project, 1)
            .attempt("resumed", &format!("{settings} train.batch_size=4"))
            .expect(2, &["use 2 again", "recurrent state"]);
        project.command("reproduce whole").expect(2, &["launch it on 2 ranks"]);
        on(&mut project, 2).attempt("resumed", settings).expect(0, &["resuming from step 3"]);
        project.assert_same_run("whole", "resumed");
    }

    #[test]
    fn an_error_is_said_once() {
        let mut project = Project::new();
        let outcome = on(&mut project, 2).attempt("run", "train.stesp=1").expect(2, &[]);
        assert_eq!(outcome.stderr.matches("error: ").count(), 1);
        project
            .attempt("run", "sweep.grid={seed=[1,2]}")
            .expect(2, &["a sweep cannot be launched as several ranks"]);
    }
}
