//! Whatever ends a run saves it first, and nothing of the user's is touched.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::{Child, Command};

use crate::hub_server::{Fault, Hub};
use crate::support::*;

fn stop(child: Child, name: &str, code: i32) {
    signal(&child, name);
    Outcome::of(child).expect(code, &[]);
}

fn goes_on(project: &Project, child: &mut Child, run: &str) {
    let lines = project.logged_lines(run);
    wait_for(child, || project.logged_lines(run) > lines + 20);
    assert!(child.try_wait().unwrap().is_none());
}

#[test]
fn clearing_the_cache_leaves_stages_in_use_and_the_users_folders() {
    let project = Project::scratch("");
    project.write("text.txt", "a stitch in time saves nine\n".repeat(20));
    project.write("cache/stages/my-notes/a.txt", "mine");
    let mut child =
        project.start_endless("run", "data={kind='text',path='text.txt',tokenizer='char',seq_len=8}");
    assert!(project.command("cache clear").expect(0, &["is in use"]).stdout.contains("removed 0"));
    goes_on(&project, &mut child, "run");
    stop(child, "TERM", 143);
    assert!(project.command("cache clear").stdout.contains("removed 2"));
    assert_eq!(project.list("cache/stages"), ["my-notes"]);
    project.write("mine/verdict.md", "mine");
    project.attempt("mine", "").expect(2, &["would overwrite its verdict.md"]);
}

#[test]
fn a_hangup_saves_the_run_unless_it_is_ignored() {
    let mut project = Project::new();
    // The tests themselves may run under `nohup`.
    project.launcher = "env --default-signal=HUP".into();
    stop(project.start_endless("run", ""), "HUP", 129);
    assert_eq!(project.list("run/checkpoints").len(), 1);
    project.launcher = "nohup".into();
    let mut child = project.start_endless("nohup", "");
    signal(&child, "HUP");
    goes_on(&project, &mut child, "nohup");
    stop(child, "TERM", 143);
}

#[test]
fn a_run_resumes_without_the_checkpoint_that_it_began_from() {
    let project = Project::new();
    project.run("a", "train.steps=4");
    let command = "recipe.toml --from a --set train.checkpoint_every=2";
    project.command(command).expect(0, &[]);
    let run = format!("results/recipe/{}", project.list("results/recipe")[0]);
    project.copy_as_stopped_before(&run, "stopped", 10);
    fs::remove_dir_all(project.path("a")).unwrap();
    fs::rename(project.path("results"), project.path("aside")).unwrap();
    project.command(&format!("{command} --out stopped")).expect(0, &["resuming from step 8"]);
    fs::rename(project.path("aside"), project.path("results")).unwrap();
    project.assert_same_run(&run, "stopped");
    project.command(command).expect(0, &["already finished"]);
    project.command(&format!("{command} --set seed=1")).expect(2, &["is gone"]);
}

#[test]
fn a_moved_run_finds_its_inputs_or_says_what_to_pass() {
    let project = Project::new();
    project.run("results/deep/run", "");
    fs::rename(project.path("results/deep/run"), project.path("moved")).unwrap();
    project.command("export moved --out exported").expect(0, &[]);
    assert!(project.command("reproduce moved").expect(0, &[]).stdout.contains("bit-identical"));
    fs::rename(project.path("target"), project.path("elsewhere")).unwrap();
    project.command("export moved --out again").expect(2, &["pass --set target.source=PATH"]);
    project.command("export moved --out again --set target.source=elsewhere").expect(0, &[]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_sweep_goes_on_after_its_binary_is_replaced() {
    let mut project = Project::scratch("sweep.grid.seed = [1, 2]");
    project.under("cp \"$1\" runner; shift; set -- ./runner \"$@\"");
    let mut child = project.start("sweep", "train.steps=300");
    wait_for(&mut child, || !project.list("sweep/trials").is_empty());
    fs::remove_file(project.path("runner")).unwrap();
    assert!(Outcome::of(child).expect(0, &[]).stdout.contains("2 finished"));
}

#[test]
fn a_folder_whose_name_is_not_utf8_is_refused_first() {
    let project = Project::new();
    let mut command = Command::new(env!("CARGO_BIN_EXE_runner"));
    command.current_dir(project.path("")).env("RUNNER_CACHE", project.path("cache"));
    let output =
        command.args(["recipe.toml", "--out"]).arg(std::ffi::OsStr::from_bytes(b"caf\xe9")).output().unwrap();
    assert!(
        output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("is not UTF-8")
    );
    assert!(!project.path("cache").exists());
}

#[test]
fn a_live_run_is_exported_and_listed() {
    let project = Project::new();
    let child = project.start_endless("results/run", "train.checkpoint_every=1 train.keep_checkpoints=1");
    let exports =
        Vec::from_iter((0..25).map(|index| project.command(&format!("export results/run --out e{index}"))));
    let listed = project.command("list").stdout;
    stop(child, "TERM", 143);
    exports.into_iter().for_each(|outcome| _ = outcome.expect(0, &[]));
    assert!(listed.contains("running") && !listed.contains(" 0 steps"), "{listed}");
}

fn with_hub() -> (Project, Hub) {
    let mut project = Project::new();
    let hub = Hub::serve(&mut project);
    hub.model("owner/tiny", &fixture("models/llama"));
    (project, hub)
}

#[test]
#[ignore = "slow"]
fn slow_a_download_waits_for_another_programs() {
    let (project, _hub) = with_hub();
    let etag = crate::hub_server::sha256(&project.bytes("target/model.safetensors"));
    let name = format!("hub/hub/.locks/models--owner--tiny/{etag}.lock");
    project.write(&name, "");
    let lock = fs::File::open(project.path(&name)).unwrap();
    lock.lock().unwrap();
    let mut children = ["a", "b"].map(|run| project.start(run, "target.source=owner/tiny"));
    std::thread::sleep(std::time::Duration::from_secs(12));
    assert!(children.iter_mut().all(|child| child.try_wait().unwrap().is_none()));
    drop(lock);
    children.into_iter().for_each(|child| _ = Outcome::of(child).expect(0, &[]));
}

#[test]
fn xet_can_be_switched_off() {
    let (mut project, hub) = with_hub();
    hub.state().offers_xet = true;
    project.variables.extend([("HF_HUB_DISABLE_XET", "1".into()), ("HF_TOKEN", "token".into())]);
    hub.state().fault = Some(("GET .*model.safetensors", Fault::Corrupt, 1));
    project.attempt("hub", "target.source=owner/tiny").expect(0, &["is damaged"]);
    project.run("local", "");
    project.assert_same_run("hub", "local");
    let heard = hub.state().heard.clone();
    assert!(
        !heard.contains("xet-read-token")
            && heard.matches("GET ").count() == heard.matches("Bearer token").count()
    );
}
