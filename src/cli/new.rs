//! `runner new`

use std::path::{Path, PathBuf};

use clap::Args;

use crate::error::{Error, Result};
use crate::io::{atomic, shipped};
use crate::recipe;

const STARTER: &str = include_str!("starter.toml");

#[derive(Args)]
pub struct NewArguments {
    /// The file to create [default: print to stdout]
    file: Option<PathBuf>,
    /// Instead, write the example recipes and their data to recipes/, and the JSON Schema to schemas/
    #[arg(long, conflicts_with = "file")]
    shipped: bool,
}

impl NewArguments {
    pub fn execute(self) -> Result<String> {
        let check_absent = |path: &Path, hint: &str| match path.exists() {
            true => Err(Error::input(format!("{} already exists", path.display())).hint(hint)),
            false => Ok(()),
        };
        if self.shipped {
            let (recipes, schema) = (Path::new("recipes"), Path::new("schemas/recipe.json"));
            [recipes, schema]
                .into_iter()
                .try_for_each(|path| check_absent(path, "run this in another folder"))?;
            shipped::unpack(recipes).and_then(|()| atomic::write(schema, recipe::json_schema()))?;
            return Ok("wrote recipes/ and schemas/; try `runner recipes/quickstart.toml`\n".into());
        }
        let Some(file) = self.file else { return Ok(STARTER.into()) };
        check_absent(&file, "choose another name").and_then(|()| atomic::write(&file, STARTER))?;
        Ok(format!(
            "wrote {0}; check it with `runner plan {0}`, and run it with `runner {0}`\n",
            file.display()
        ))
    }
}
