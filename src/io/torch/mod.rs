//! The dicts that `torch.save` writes: a zip archive of a pickle and of the tensors' storages.

mod archive;
mod dict;
mod tensor;
#[cfg(test)]
mod tests;

pub use dict::{Entry, integer, list, state};
