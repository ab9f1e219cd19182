//! The files of each source of `[data]`, and of `[eval]`.

use crate::data::text::BPE;
use crate::data::{DataConfig, DataFile, DataKind, Holdout, Selection};
use crate::error::{Error, Result};
use crate::io::Store;
use crate::recipe::Recipe;
use crate::stages::Corpus;

/// The number of held-out samples of random data, unless `[eval]` sets it.
const DRAWN_SAMPLES: usize = 8;

#[derive(Clone)]
pub struct Files {
    pub table: String,
    pub files: Vec<DataFile>,
    /// `files` before the held-out ones were removed.
    all_files: Vec<DataFile>,
    pub selection: Selection,
    /// Files whose documents must stay out of its token stream.
    pub held_out: Vec<DataFile>,
    pub chat_template: Option<DataFile>,
}

impl Files {
    /// Returns the files of each training source, and those of `eval.path` and `[eval.test]`.
    pub fn find(recipe: &Recipe, store: &Store) -> Result<(Vec<Self>, [Option<Self>; 2])> {
        let key = serde_json::json!([
            "files",
            recipe.data,
            recipe.eval,
            recipe.eval.batches.map(|_| recipe.eval_batch_size())
        ]);
        store.shared(key, || Self::search(recipe, store))
    }

    fn search(recipe: &Recipe, store: &Store) -> Result<(Vec<Self>, [Option<Self>; 2])> {
        let Recipe { data, eval, .. } = recipe;
        let find = |table: String, kind: &DataKind, path, sha256, selection| {
            let files = kind
                .files(store, path, sha256, selection)
                .map_err(|error| error.key(format!("{table}.path")))?;
            let template = kind.chat_template().map(|path| Ok(DataFile::local(path, store.pin(path)?)));
            let chat_template =
                template.transpose().map_err(|error: Error| error.key("data.chat_template"))?;
            Ok::<_, Error>(Self {
                table,
                all_files: files.clone(),
                files,
                selection,
                held_out: Vec::new(),
                chat_template,
            })
        };
        let mut training = Vec::new();
        for (index, source) in data.sources().into_iter().enumerate() {
            let table = data.table(index);
            check_holdout(source, eval.path.is_some())
                .map_err(|error| error.key(format!("{table}.holdout")))?;
            training.push(find(
                table,
                &source.kind,
                source.path.as_ref(),
                source.sha256.as_ref(),
                source.selection(),
            )?);
        }
        let drawn =
            || eval.batches.map_or(DRAWN_SAMPLES, |batches| batches.saturating_mul(recipe.eval_batch_size()));
        let limit = eval.limit.or(data.kind.is_endless().then(drawn));
        let held_out = (eval.path.is_some() || data.kind.is_endless()).then(|| {
            find("eval".into(), &data.kind, eval.path.as_ref(), eval.sha256.as_ref(), Selection::first(limit))
        });
        let test = eval.test.as_ref().map(|test| {
            find(
                "eval.test".into(),
                &data.kind,
                Some(&test.path),
                test.sha256.as_ref(),
                Selection::first(test.limit),
            )
        });
        let (held_out, test) = (held_out.transpose()?, test.transpose()?);
        let chooses = |file: &&DataFile| {
            held_out.iter().flat_map(|own| &own.files).any(|other| other.hash == file.hash)
        };
        if let Some(file) =
            test.iter().flat_map(|own| &own.files).filter(|file| !file.hash.is_empty()).find(chooses)
        {
            return Err(Error::input(format!(
                "{} is both the test data and in `eval.path`, so the test would not be independent",
                file.name
            ))
            .hint("name other data in one of them; `data.holdout` takes some from the training data")
            .key("eval.test.path"));
        }
        Ok((training, [held_out, test]))
    }

    /// Its text, if `source` is of that kind.
    pub fn corpus<'a>(&'a self, source: &'a DataConfig) -> Option<Corpus<'a>> {
        let DataKind::Text(config) = &source.kind else { return None };
        let Self { files, all_files, held_out, .. } = self;
        Some(Corpus { config, files, all_files, held_out, holdout: source.holdout })
    }
}

fn check_holdout(source: &DataConfig, has_eval_path: bool) -> Result<()> {
    let trains_tokenizer =
        matches!(&source.kind, DataKind::Text(text) if text.tokenizer.as_deref() == Some(BPE));
    match source.holdout {
        Some(_) if has_eval_path => {
            Err(Error::input("`data.holdout` and `eval.path` both name held-out data")
                .hint("keep one; `unset = [\"eval.path\"]` or `--unset` drops an inherited key"))
        }
        Some(holdout)
            if trains_tokenizer && (matches!(holdout, Holdout::Count(_)) || source.limit.is_some()) =>
        {
            Err(Error::input(
                "with `tokenizer = \"bpe\"`, the text is held out before it is tokenized, so samples \
                 cannot be counted",
            )
            .hint(
                "give `holdout` as a fraction, such as 0.1, and no `limit`; or name the text in `eval.path`",
            ))
        }
        _ => Ok(()),
    }
}
