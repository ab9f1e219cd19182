//! `runner table`, and what a sweep's report concludes.

use serde_json::{Value, json};

use crate::support::*;
use crate::sweeps::rows;
use crate::variables::{SWEEP, project};

fn table(project: &Project, arguments: &str) -> Vec<Value> {
    project
        .command(&format!("table {arguments} --format json"))
        .expect(0, &[])
        .json()
        .as_array()
        .unwrap()
        .clone()
}

#[test]
fn tables_and_the_report_give_the_trials_figures() {
    let project = project(SWEEP);
    let printed = project.run("sweep", "sweep.seeds=2 data.holdout=4 eval.every=1").stdout;
    let losses = |keep: &dyn Fn(&str, &str) -> bool| {
        let own = rows(&project, "sweep").into_iter().filter(|row| keep(&row["optimizer"], &row["vars.lr"]));
        Vec::from_iter(own.map(|row| row["eval.loss"].parse::<f64>().unwrap()))
    };
    let found = table(&project, "sweep --metrics eval.loss,model.parameters");
    assert_eq!((found.len(), &found[4]["values"]), (6, &json!({ "optimizer": "muon", "vars.lr": 0.01 })));
    let [a, b] = losses(&|optimizer, lr| (optimizer, lr) == ("muon", "0.01"))[..] else { panic!() };
    let figures = |row: &Value| {
        numbers(&["mean", "std", "count"].map(|part| row["metrics"]["eval.loss"][part].clone()).into())
    };
    assert_near(&figures(&found[4]), &[(a + b) / 2.0, (a - b).abs() / 2f64.sqrt(), 2.0], 1e-12);
    assert_eq!(
        found[0]["metrics"]["model.parameters"]["mean"].as_f64(),
        project.plan("sweep=false")["parameters"].as_f64()
    );
    let muon = figures(&table(&project, "sweep --by optimizer")[1]);
    assert_near(
        &[muon[0], muon[2]],
        &[losses(&|optimizer, _| optimizer == "muon").iter().sum::<f64>() / 6.0, 6.0],
        1e-12,
    );
    project.command("table sweep --by optimiser").expect(2, &["did you mean `optimizer`?"]);
    project.command("table sweep --metrics eval.los").expect(2, &["did you mean `eval.loss`?"]);

    let format = |name: &str| project.command(&format!("table sweep --format {name}")).expect(0, &[]).stdout;
    let best = format("markdown").split("**").nth(1).unwrap().to_owned();
    assert!(
        format("latex").contains(&format!("\\textbf{{{}}}", best.replace('±', "$\\pm$")))
            && format("text").contains(&best)
    );
    assert!(
        format("csv")
            .starts_with("optimizer,vars.lr,eval.loss.mean,eval.loss.std,eval.loss.count\nplain,0.003,")
    );

    let (page, winner) = (project.text("sweep/report.html"), rows(&project, "sweep").remove(0));
    let opening = format!(
        "The winner is optimizer = {}, vars.lr = {}, with eval.loss {best} over 2 seeds.",
        winner["optimizer"], winner["vars.lr"]
    );
    assert!(page.find(&opening) < page.find("<h2>") && printed.contains(&opening), "{printed}");
    assert_eq!(page.contains("edge of its range"), winner["vars.lr"] != "0.01");
    for part in [
        "standard deviation across seeds",
        "class=\"heat\"",
        "on a log scale",
        "by tokens",
        "by seconds",
        "<polygon",
        "model.parameters",
    ] {
        assert!(page.contains(part), "{part}");
    }
    std::fs::remove_file(project.path("sweep/report.html")).unwrap();
    project.command("report sweep").expect(0, &[]);
    assert_eq!(project.text("sweep/report.html"), page);
}

#[test]
fn a_lead_is_held_against_the_spread_over_seeds() {
    let project = Project::scratch("[sweep]\nseeds = 2\ngrid.'optimizer.adamw.lr' = [1e-3, 1e-2]");
    project.run("sweep", "");
    for (scores, phrase) in [
        (
            [1.0, 1.2, 2.0, 2.2],
            "lead of 1.0 over the runner-up (optimizer.adamw.lr = 0.01) is larger than the standard deviation across seeds (0.14).",
        ),
        ([1.0, 2.0, 1.1, 2.1], "is within the standard deviation across seeds (0.71)"),
        ([1.0, 2.0, 1.1, 2.1], "No single axis has a significant effect on train.loss_smoothed"),
    ] {
        project.edit_json("sweep/sweep.json", |sweep| {
            (0..4).for_each(|trial| {
                sweep["trials"][trial]["metrics"]["train.loss_smoothed"] = scores[trial].into()
            });
        });
        project.command("report sweep").expect(0, &[]);
        assert!(project.text("sweep/report.html").contains(phrase), "{phrase}");
    }
    assert!(project.run("one", "sweep.seeds=1").stdout.contains("may be chance"));
}

#[test]
fn only_seeds_share_a_row() {
    let project = Project::scratch("");
    for (out, settings) in
        [("a", ""), ("b", "seed=1"), ("c", "optimizer.adamw.lr=0.1"), ("d", "train.ema.decay=0.5")]
    {
        project.run(out, settings);
    }
    let counts = |names: &str| {
        Vec::from_iter(table(&project, names).iter().map(|row| row["metrics"]["train.loss"]["count"].clone()))
    };
    assert_eq!(counts("a b c a"), [2, 1]);
    assert_eq!(table(&project, "a c")[1]["values"], json!({ "optimizer.adamw.lr": 0.1 }));
    assert_eq!(counts("a d"), [1, 1]);
    project.write("rows.jsonl", noise_rows(40..80));
    project.run("e", "seed=2");
    assert_eq!(counts("a b e"), [2, 1]);
    project.command("table a e").expect(0, &["is not comparable"]);
    project.run("f", "seed=2 optimizer.adamw.lr=0.1");
    project.command("table a c e f --by optimizer.adamw.lr").expect(2, &["cannot be averaged"]);

    for (out, steps) in [("short", 2), ("long", 3)] {
        project
            .attempt(out, &format!("sweep.grid.'optimizer.adamw.lr'=[1e-3,1e30] train.steps={steps}"))
            .expect(1, &[]);
    }
    let both = table(&project, "short long");
    assert_eq!(both[2]["values"], json!({ "train.steps": 3, "optimizer.adamw.lr": 1e-3 }));
    assert_eq!(both[3]["metrics"]["train.loss_smoothed"], json!({ "mean": null, "std": null, "count": 0 }));
}

#[test]
fn users_text_stays_text_in_every_format() {
    let name = r#"=[a]_b & 5% \input{x} $#^~|<b>"--é你"#;
    let project = Project::scratch(&format!(
        "[sweep.variants.'<i>']\n'{name}' = {{}}\nother = {{ 'train.steps' = 2 }}"
    ));
    project.run("sweep", "");
    let each = ["markdown", "csv", "latex"].map(|format| {
        project.command(&format!("table sweep --metrics train.total_tokens --format {format}")).stdout
    });
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!("users_text", each.join("\n"));
    });
    assert_eq!(table(&project, "sweep")[0]["values"]["<i>"], name);
    let page = project.text("sweep/report.html");
    assert!(page.contains("&lt;b&gt;") && !page.contains("<b>\"") && !page.contains("<i>"));
}

#[test]
fn a_report_is_written_while_its_run_goes_on() {
    let project = Project::new();
    let child = project.start_endless("run", "");
    project.command("report run").expect(0, &[]);
    let page = project.text("run/report.html");
    signal(&child, "TERM");
    Outcome::of(child).expect(143, &[]);
    assert!(page.contains("running after") && page.contains("<svg") && page.contains("Graph"));
    let totals = project.series("run", "train.total_tokens");
    assert_eq!(totals[2], project.series("run", "train.tokens")[..3].iter().sum::<f64>());
}
