//! Which instruction set the ops use.

use std::sync::LazyLock;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// The widest instructions that this processor has. `RUNNER_SIMD=avx2` or `portable` caps them.
pub fn level() -> Level {
    static LEVEL: LazyLock<Level> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let cap = std::env::var("RUNNER_SIMD").unwrap_or_default();
            if cap != "portable" && has!("avx2") && has!("fma") && has!("f16c") {
                return if cap != "avx2" && has!("avx512f") { Level::Avx512 } else { Level::Avx2 };
            }
        }
        Level::Portable
    });
    *LEVEL
}

/// The name of the instruction set in use: `AVX512`, `AVX2` or `PORTABLE`.
pub fn instructions() -> String {
    format!("{:?}", level()).to_uppercase()
}
