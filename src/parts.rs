//! Registering a part in one line, which also declares its file as a module.

/// For parts that are tables of a recipe. Each `file::Type,` becomes an optional table named after its
/// file, which the type's doc comment describes.
macro_rules! register_tables {
    ($(#[$meta:meta])* pub struct $name:ident: dyn $trait:path { $($file:ident::$part:ident,)* }) => {
        $(mod $file;)*

        $(#[$meta])*
        #[derive(Debug, Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        pub struct $name {
            $(pub $file: Option<$file::$part>,)*
        }

        impl $name {
            /// The parts that the recipe has, by name, in the order of their registration.
            pub fn parts(&self) -> Vec<(&'static str, std::rc::Rc<dyn $trait>)> {
                let mut parts: Vec<(&'static str, std::rc::Rc<dyn $trait>)> = Vec::new();
                $(if let Some(part) = &self.$file {
                    parts.push((stringify!($file), std::rc::Rc::new(part.clone())));
                })*
                parts
            }
        }
    };
}

/// For parts that have no settings. Each `file::Type,` becomes an entry of a list.
macro_rules! register_list {
    ($(#[$meta:meta])* pub static $name:ident: dyn $trait:path { $($file:ident::$part:ident,)* }) => {
        $(pub mod $file;)*

        $(#[$meta])*
        pub static $name: &[&dyn $trait] = &[$(&$file::$part),*];
    };
}

pub(crate) use {register_list, register_tables};
