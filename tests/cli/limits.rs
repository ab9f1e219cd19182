//! Past each limit of docs/reference/limits.md, the refusal comes within 4 GB of address space and 20 s of CPU time.

use std::io::Write;

use crate::refusals::Refusals;
use crate::support::*;

fn project() -> Project {
    let mut project = Project::new();
    project.variables.push(("RAYON_NUM_THREADS", "2".into()));
    project.under("ulimit -v 4000000; ulimit -t 20");
    project
}

#[test]
fn recipes() {
    let project = project();
    (0..70).for_each(|link| project.write(&format!("{link}.toml"), format!("extends = '{}.toml'", link + 1)));
    (0..70).for_each(|link| project.write(&format!("w{link}.toml"), ""));
    let wide = format!("extends = {:?}", Vec::from_iter((0..70).map(|link| format!("w{link}.toml"))));
    let mut refusals = Refusals::default();
    for (recipe, said) in [
        ("# ".repeat(1 << 20), "limit of 1 MiB"),
        (format!("seed = {}", "[".repeat(100_000)), "not valid TOML"),
        (format!("{}b = 1", "a.".repeat(100_000)), "not valid TOML"),
        ("extends = '0.toml'".into(), "limit of 64 files"),
        (wide, "limit of 64 files"),
        ("extends = 'recipe.toml'".into(), "extends itself"),
        (format!("{RECIPE}[sweep]\nseeds = 1000000000000"), "4096"),
        (format!("{RECIPE}accumulate = 1000000000000"), "accumulate"),
    ] {
        project.write("recipe.toml", &recipe);
        let last_line = String::from_iter(recipe.lines().last().unwrap().chars().take(30));
        refusals.add(&project, last_line.trim(), project.attempt("run", "").expect(2, &[said]));
    }
    refusals.assert_snapshot("recipe_limits");
}

#[test]
fn rows() {
    let project = project();
    let gzip = |text: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(text).and_then(|()| encoder.finish()).unwrap()
    };
    for (name, start) in [("a.jsonl.gz", "{\"q\": \""), ("a.json.gz", "[{\"q\": \""), ("a.csv.gz", "q\n\"")] {
        // Five gigabytes, unpacked.
        project.write(name, [gzip(start.as_bytes()), gzip(&[b'x'; 1 << 22]).repeat(1200)].concat());
        project.attempt("run", &format!("data.path={name}")).expect(2, &[name, "limit of 64 MiB"]);
    }
    project.write("deep.jsonl", "{\"q\": ".repeat(100_000));
    project.attempt("run", "data.path=deep.jsonl").expect(2, &["deep.jsonl:1", "recursion limit"]);
}

#[test]
fn sizes_that_headers_claim() {
    let project = project();
    let header = "{'descr': '<u2', 'fortran_order': False, 'shape': (99999999999999999,), }";
    project.write(
        "ids.npy",
        [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), &[0; 64]].concat(),
    );
    project
        .attempt("run", "data={kind='tokens',path='ids.npy'}")
        .expect(2, &["ids.npy", "99999999999999999"]);

    let tensor = r#"{"a":{"dtype":"F32","shape":[1099511627776],"data_offsets":[0,4398046511104]}}"#;
    for length in [1 << 60, tensor.len() as u64] {
        project.write("target/model.safetensors", [&length.to_le_bytes(), tensor.as_bytes()].concat());
        project.attempt("run", "").expect(2, &["model.safetensors"]);
    }
    for key in ["num_hidden_layers", "hidden_size"] {
        project.edit_json("target/config.json", |config| config[key] = (1u64 << 40).into());
        project.attempt("run", "").expect(2, &["config.json", key]);
        copy(&fixture("models/llama/config.json"), &project.path("target/config.json"));
    }
}

#[test]
fn clips() {
    let project = project();
    copy(&repository("recipes/data/voxtral_smoke"), &project.path(""));
    // 3,601 seconds of 16 bits at 1 kHz.
    let (mut header, bytes) = (project.bytes("clips/0_chirp_16k.wav")[..44].to_vec(), 7_202_000u32);
    for (at, value) in [(4, bytes + 36), (24, 1000), (28, 2000), (40, bytes)] {
        header[at..at + 4].copy_from_slice(&value.to_le_bytes());
    }
    project.write("long.wav", [header, vec![0; bytes as usize]].concat());
    project.command("generate model --audio long.wav").expect(2, &["long.wav", "limit of one hour"]);
}
