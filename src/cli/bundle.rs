//! `runner bundle`: copies a run's records, its parents' records and their local inputs into one
//! self-contained folder.

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, Path, PathBuf};

use clap::Args;
use indicatif::DecimalBytes;
use serde_json::json;

use super::names;
use super::record::Record;
use crate::data::DataFile;
use crate::error::{Error, FileContext, Result};
use crate::eval::tasks::TaskFiles;
use crate::export::huggingface::side_files;
use crate::graph::{Environment, Files};
use crate::io::folder::{entries, name, size};
use crate::io::{ADAPTER_CONFIG, Source, Store, atomic};
use crate::models::Lineage;
use crate::recipe::{self, Layered, Overrides, Recipe, SweepRecipe};
use crate::results::{self, Location, Lock, RECIPE, Standings};
use crate::train::log;
use crate::{redact, run, sweep};

/// Files beside a model's weights that a lock does not list.
const INDEXES: [&str; 4] =
    ["model.safetensors.index.json", "pytorch_model.bin.index.json", "state.json", Lineage::FILE];

#[derive(Args)]
pub struct BundleArguments {
    /// A finished run or sweep: its folder, the start of its id, or its recipe
    #[arg(value_name = "RUN_OR_SWEEP")]
    source: PathBuf,
    /// The folder to write the bundle to. It must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

impl BundleArguments {
    pub fn execute(self, environment: &Environment) -> Result<String> {
        let source = names::stored(&self.source, environment)?;
        let standings = Standings::read(&source)?;
        if standings.is_none() {
            Record::finished(&source)?;
        }
        let source = source.canonicalize().reading(&source)?;
        let mut parents = 0;
        atomic::write_folder(&run::vacant(&self.out)?, |root| {
            let root = root.canonicalize().writing(root)?;
            let mut bundle = Bundle {
                root: root.clone(),
                store: &environment.store,
                parents: BTreeMap::new(),
                copied: HashSet::new(),
                checked: HashSet::new(),
            };
            match &standings {
                Some(standings) => bundle.add_sweep(&source, standings)?,
                None => bundle.add_run(&source, &root)?,
            }
            parents = entries(&root.join("parents")).len();
            let text = "# A runner bundle\n\n`runner reproduce THIS_FOLDER` trains it again, starting with \
                        the runs in `parents/`, and compares the results with these records. \
                        `inputs/` has the local files that they read.\n";
            atomic::write(&root.join("README.md"), text)
        })?;
        let out = self.out.display();
        let parents = if parents == 0 {
            String::new()
        } else {
            format!(", including the records of its parent runs ({parents})")
        };
        Ok(format!(
            "wrote {} to {out}{parents}\n`runner reproduce {out}` runs it again anywhere\n",
            DecimalBytes(size(&self.out))
        ))
    }
}

struct Bundle<'a> {
    root: PathBuf,
    store: &'a Store,
    /// Maps each parent's exported model to the folder of its record in the bundle.
    parents: BTreeMap<PathBuf, PathBuf>,
    copied: HashSet<PathBuf>,
    /// Data settings whose files are already copied and verified. A sweep's trials mostly share them.
    checked: HashSet<String>,
}

fn changed(path: &Path) -> Error {
    Error::input(format!("{} has changed since the run read it", path.display()))
        .hint("put the original back, or run the recipe again and bundle that")
}

/// The local files that a recipe's data is made of.
fn data_files(recipe: &Recipe, store: &Store) -> Result<Vec<DataFile>> {
    let (training, held_out) = Files::find(recipe, store)?;
    let tasks: Vec<TaskFiles> =
        recipe.eval.tasks.values().map(|task| TaskFiles::find(task, store)).collect::<Result<_>>()?;
    let all = training
        .into_iter()
        .chain(held_out.into_iter().flatten())
        .flat_map(|own| own.files.into_iter().chain(own.chat_template));
    Ok(all
        .chain(tasks.iter().flat_map(TaskFiles::all).cloned())
        .filter(|file| file.is_local() && !file.hash.is_empty())
        .collect())
}

impl Bundle<'_> {
    /// Where an input goes in the bundle. Inputs keep their relative layout, so globs and manifests still
    /// work.
    fn place(&self, path: &Path) -> PathBuf {
        let mut plain = PathBuf::new();
        for part in path.components() {
            if part == Component::ParentDir {
                plain.pop();
            } else {
                plain.push(part);
            }
        }
        if let Some(record) = self.parents.get(&plain) {
            return record.join(name(&plain));
        }
        let starts = [
            (std::env::current_dir().ok(), "inputs"),
            (redact::home(), "inputs/_home"),
            (Some("/".into()), "inputs/_root"),
        ];
        let mut places = starts.iter().filter_map(|(start, inner)| {
            Some(self.root.join(inner).join(plain.strip_prefix(start.as_ref()?).ok()?))
        });
        places.next().unwrap_or(plain)
    }

    /// How a file in the bundle's `folder` refers to an input. URLs and hub ids are unchanged.
    fn named_from(&self, folder: &Path, text: &str) -> String {
        match pathdiff::diff_paths(self.place(text.as_ref()), folder).filter(|_| text.starts_with('/')) {
            Some(path) if path.starts_with("..") => path.to_string_lossy().into(),
            Some(path) => Path::new(".").join(path).to_string_lossy().into(),
            None => text.into(),
        }
    }

    fn copy(&mut self, file: &Path) -> Result<()> {
        self.store.monitor.check_stop()?;
        if file.is_file() && self.copied.insert(file.into()) {
            atomic::copy(file, &self.place(file))
        } else {
            Ok(())
        }
    }

    /// A model that a parent run exported is bundled as that run's record, to be retrained. Other models are
    /// copied.
    fn add_model(&mut self, source: &Path, files: &BTreeMap<String, String>, lock: &Lock) -> Result<()> {
        let found = results::lost_export(source, std::slice::from_ref(lock)).unwrap_or(source.into());
        if !found.exists() && results::exporter_of(&found).is_none() {
            return Err(Error::input(format!("the run read {}, which is gone", source.display()))
                .hint("put it back, or run the recipe that made it again"));
        } else if let Some((run, summary)) = results::exporter_of(&found) {
            let record = self.root.join("parents").join(format!("{}-{}", summary.name, summary.id));
            let is_new = !self.parents.values().any(|other| *other == record);
            self.parents.insert(source.into(), record.clone());
            return if is_new { self.add_run(run, &record) } else { Ok(()) };
        }
        if source.join(ADAPTER_CONFIG).exists() {
            self.add_base(source, files)?;
        }
        for (file, hash) in files.iter().map(|(file, hash)| (source.join(file), hash)) {
            if !self.copied.contains(&file) && self.store.hash(&file)? != *hash {
                return Err(changed(&file));
            }
            self.copy(&file)?;
        }
        side_files().chain(INDEXES).try_for_each(|file| self.copy(&source.join(file)))
    }

    /// Puts the files that an adapter takes from its base model beside it.
    fn add_base(&mut self, adapter: &Path, files: &BTreeMap<String, String>) -> Result<()> {
        let source = Source::folder(self.store, adapter)?;
        let all = files
            .keys()
            .map(String::as_str)
            .chain(side_files().chain(INDEXES).filter(|file| source.has(file)).map(|file| -> &str { file }));
        for file in all.filter(|file| !adapter.join(file).exists()) {
            if let Some(hash) = files.get(file)
                && source.hash(file)? != *hash
            {
                return Err(changed(&source.fetch(file)?));
            } else if self.copied.insert(adapter.join(file)) {
                atomic::copy(&source.fetch(file)?, &self.place(&adapter.join(file)))?;
            }
        }
        Ok(())
    }

    fn add_data(&mut self, recipe: &Recipe, lock: &Lock) -> Result<Vec<String>> {
        let recorded = HashSet::<&String>::from_iter(lock.data.values().flatten().map(|file| &file.hash));
        let files = data_files(recipe, self.store)?;
        for DataFile { name, hash, .. } in &files {
            if !recorded.contains(hash) {
                return Err(changed(name.as_ref()));
            }
            // Megatron and datatrove store the token ids' dtype in a file beside the data.
            let beside = [Path::new(name).with_extension("idx"), format!("{name}.metadata").into()];
            [name.into()].iter().chain(&beside).try_for_each(|file| self.copy(file))?;
        }
        // A manifest is not among the files that it lists.
        local_paths(recipe).iter().try_for_each(|path| self.copy(path.as_ref()))?;
        Ok(files.into_iter().map(|file| file.hash).collect())
    }

    fn add_run(&mut self, run: &Path, to: &Path) -> Result<()> {
        let Record { mut lock, summary, recipe, .. } = Record::read(run)?;
        let former = Location::read(run);
        let locate = |text: &str| recipe::locate_after_move(text, false, run, former.as_deref());
        let is_local = |text: &str| text.starts_with(['.', '~', '/']);
        for model in lock.models.values().filter(|model| is_local(&model.source)) {
            self.add_model(locate(&model.source).as_ref(), &model.files, &lock)?;
        }
        if let Some(from) = recipe.train.from.as_deref().map(Path::new) {
            if !from.exists() {
                return Err(Error::input(format!(
                    "the run started from the checkpoint {}, which is gone",
                    from.display()
                ))
                .hint("put it back"));
            }
            entries(from).iter().try_for_each(|file| self.copy(file))?;
        }
        let data = json!([recipe.data, recipe.eval, lock.data]).to_string();
        let is_new = !local_paths(&recipe).is_empty() && self.checked.insert(data);
        let hashes = is_new.then(|| self.add_data(&recipe, &lock)).transpose()?;

        let files = lock.data.values_mut().flatten().chain(&mut lock.from).map(|file| &mut file.path);
        for path in
            files.chain(lock.models.values_mut().map(|model| &mut model.source)).filter(|path| is_local(path))
        {
            *path = self.named_from(to, &locate(path));
        }
        lock.write(to)?;
        atomic::write(&to.join(RECIPE), recipe::moved_recipe(run, &|path| self.named_from(to, path))?)?;
        atomic::copy(&run.join(log::FILE), &to.join(log::FILE))?;
        summary.write(to)?;
        hashes.map_or(Ok(()), |hashes| self.check_data(to, &hashes))
    }

    /// The bundled recipe must find the same files, and all of them in the bundle.
    fn check_data(&self, record: &Path, hashes: &[String]) -> Result<()> {
        let quiet = self.store.with_monitor(crate::monitor::Monitor::silent());
        let found = data_files(&Recipe::of_run(record, &Overrides::default())?.0, &quiet).unwrap_or_default();
        if found.iter().map(|file| &file.hash).eq(hashes)
            && found.iter().all(|file| Path::new(&file.name).starts_with(&self.root))
        {
            return Ok(());
        }
        Err(Error::input("the data cannot be bundled: its copy does not resolve to the same files").hint(
            "if a manifest names its clips by absolute paths, make them relative, and run the recipe again",
        ))
    }

    fn add_sweep(&mut self, folder: &Path, standings: &Standings) -> Result<()> {
        let (file, root) = (SweepRecipe::file(folder), self.root.clone());
        if !standings.is_over()
            || !file.exists()
            || !standings
                .trials
                .iter()
                .any(|entry| results::is_run(&folder.join(results::TRIALS).join(&entry.id)))
        {
            return Err(Error::input(format!(
                "the sweep in {} has not finished, or lacks its recipe or its trials",
                folder.display()
            ))
            .hint("run its recipe once more, which trains only what is missing"));
        }
        for trial in names::runs_in(folder)? {
            self.add_run(&trial, &root.join(results::TRIALS).join(name(&trial)))?;
        }
        let layered = Layered::load(&file, &Overrides::default())?;
        let mut recipe = layered.sweep_recipe();
        for candidate in sweep::candidates(&layered, &self.store.monitor)?.1.iter().flatten() {
            // A trial may have failed before it had a record.
            for path in local_paths(&candidate.recipe).iter().map(Path::new).filter(|path| path.is_file()) {
                if !self.copied.contains(path) && standings.count(results::State::Failed) == 0 {
                    return Err(changed(path));
                }
                self.copy(path)?;
            }
            recipe.add(&candidate.computed);
        }
        recipe.write(&root, &|path| self.named_from(&root, path))?;
        standings.write(&root)
    }
}

/// The recipe's local data paths (not URLs) and chat templates.
fn local_paths(recipe: &Recipe) -> Vec<String> {
    let mut eval = recipe.eval.clone();
    let paths = recipe
        .data
        .sources()
        .into_iter()
        .filter_map(|source| source.path.clone())
        .chain(eval.paths_mut().map(|path| path.clone()));
    let entries = paths.flat_map(|mut path| path.entries_mut().to_vec());
    let templates =
        recipe.data.kinds().filter_map(|kind| Some(kind.chat_template()?.to_string_lossy().into_owned()));
    entries.chain(templates).filter(|entry| entry.starts_with('/')).collect()
}
