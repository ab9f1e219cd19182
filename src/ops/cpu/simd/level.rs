//! Which instruction set the ops use.

use std::sync::LazyLock;

use crate::error::{Error, Result};

const VARIABLE: &str = "RUNNER_SIMD";
/// Its values. Each is valid on any processor, since it is only an upper limit.
const CAPS: [&str; 3] = ["portable", "avx2", "avx512"];

/// An instruction set. A processor that has one has the earlier ones too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Level {
    /// Those that this processor has, the widest last.
    pub fn supported() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") && has!("f16c") {
                let avx512 = has!("avx512f").then_some(Self::Avx512);
                return [Self::Portable, Self::Avx2].into_iter().chain(avx512).collect();
            }
        }
        vec![Self::Portable]
    }

    /// The supported level that `cap` names, or else the widest.
    fn capped(cap: &str) -> Self {
        let supported = Self::supported();
        let named = supported.iter().find(|level| level.name().eq_ignore_ascii_case(cap));
        *named.unwrap_or(&supported[supported.len() - 1])
    }

    fn name(self) -> String {
        format!("{self:?}").to_uppercase()
    }

    /// Runs `work` with these instructions, on a new pool of threads. Other threads keep their own level, so
    /// tests that run side by side do not disturb each other.
    #[cfg(test)]
    pub fn run<R: Send>(self, threads: usize, work: impl FnOnce() -> R + Send) -> R {
        assert!(Self::supported().contains(&self));
        let builder = rayon::ThreadPoolBuilder::new().num_threads(threads);
        builder.start_handler(move |_| THREAD_LEVEL.set(Some(self))).build().unwrap().install(work)
    }
}

#[cfg(test)]
thread_local! {
    /// Set on the threads of [`Level::run`].
    static THREAD_LEVEL: std::cell::Cell<Option<Level>> = const { std::cell::Cell::new(None) };
}

/// The value of `RUNNER_SIMD`, which is empty if it is not set.
fn cap() -> String {
    std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy().into()
}

/// Fails if `RUNNER_SIMD` has an unknown value. [`level`] cannot fail, so a command calls this when it starts.
pub fn check_simd_variable() -> Result<()> {
    check_cap(&cap())
}

fn check_cap(cap: &str) -> Result<()> {
    if cap.is_empty() || CAPS.iter().any(|known| known.eq_ignore_ascii_case(cap)) {
        return Ok(());
    }
    let valid = CAPS.join("`, `");
    Err(Error::input(format!("the environment variable {VARIABLE} has the unknown value {cap:?}"))
        .hint(format!("choose from `{valid}`; or unset it to use the best instructions of this CPU")))
}

/// The widest instructions that this processor has. `RUNNER_SIMD=avx2` or `portable` caps them.
#[inline]
pub fn level() -> Level {
    static LEVEL: LazyLock<Level> = LazyLock::new(|| Level::capped(&cap()));
    #[cfg(test)]
    if let Some(level) = THREAD_LEVEL.get() {
        return level;
    }
    *LEVEL
}

/// Whether the bf16 and int8 instructions (AVX512-BF16, VNNI) may be used. Setting `RUNNER_SIMD` turns them off.
pub fn allows_extensions() -> bool {
    static WIDEST: LazyLock<Option<Level>> =
        LazyLock::new(|| Level::supported().pop().filter(|_| cap().is_empty()));
    *WIDEST == Some(level())
}

/// The name of the instruction set in use: `AVX512`, `AVX2` or `PORTABLE`.
pub fn instructions() -> String {
    level().name()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_never_chooses_what_the_processor_lacks() {
        let supported = Level::supported();
        let widest = supported[supported.len() - 1];
        assert_eq!(Level::capped(""), widest);
        assert_eq!(Level::capped("portable"), Level::Portable);
        assert_eq!(Level::capped("avx2"), *supported.get(1).unwrap_or(&Level::Portable));
        assert_eq!(Level::capped("avx512"), widest);
    }

    #[test]
    fn an_unknown_cap_is_refused_with_the_valid_ones() {
        for cap in ["", "portable", "avx2", "AVX2", "avx512"] {
            assert!(check_cap(cap).is_ok(), "{cap}");
        }
        assert_eq!(Level::capped("PORTABLE"), Level::Portable);
        let error = check_cap("sse2").unwrap_err();
        assert!(error.to_string().contains("RUNNER_SIMD has the unknown value \"sse2\""));
        assert!(error.0.hint.unwrap().contains("`portable`, `avx2`, `avx512`"));
    }

    #[test]
    fn every_thread_of_a_test_has_its_level_and_names_it() {
        let before = level();
        for (level, name) in Level::supported().into_iter().zip(["PORTABLE", "AVX2", "AVX512"]) {
            assert_eq!(level.run(3, || rayon::broadcast(|_| instructions())), [name; 3]);
        }
        assert_eq!(level(), before);
    }
}
