//! The mean and standard deviation of a metric over several runs, and how many digits to show of them.

use serde::Serialize;

use super::catalog::metric;
use crate::metric::Unit;

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Score {
    pub mean: f64,
    /// The sample standard deviation, if there is more than one value.
    pub deviation: Option<f64>,
    pub count: usize,
}

impl Score {
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let values = Vec::from_iter(values);
        let count = values.len();
        // Summing offsets from the first value gives equal values a deviation of exactly 0.
        let first = *values.first()?;
        let mean = first + values.iter().map(|value| value - first).sum::<f64>() / count as f64;
        let squares: f64 = values.iter().map(|&value| (value - mean).powi(2)).sum();
        Some(Self { mean, deviation: (count > 1).then(|| (squares / (count - 1) as f64).sqrt()), count })
    }

    /// Such as "2.35 ± 0.04". The deviation has one significant digit, or two if the first is 1 or 2, and the mean
    /// is rounded to the same place.
    pub fn show(self, name: &str) -> String {
        let declared = metric(name);
        let Some(deviation) = self.deviation.filter(|size| size.is_normal()) else {
            return declared.show(self.mean);
        };
        let (scale, unit) = match declared.unit {
            Unit::Fraction => (100.0, "%"),
            Unit::Bytes => (1e-6, " MB"),
            Unit::Number | Unit::Count => (1.0, ""),
        };
        let exponent = (deviation * scale).log10().floor() as i32;
        let place = (exponent - i32::from(deviation * scale < 2.95 * 10f64.powi(exponent))).max(-12);
        let [mean, deviation] = [self.mean, deviation].map(|value| {
            let rounded = (value * scale / 10f64.powi(place)).round() * 10f64.powi(place);
            format!("{rounded:.*}{unit}", (-place).max(0) as usize)
        });
        format!("{mean} ± {deviation}")
    }
}

/// Formats a difference in a metric, with two significant digits however small it is.
pub fn show_difference(name: &str, size: f64) -> String {
    let (size, unit) = match metric(name).unit {
        Unit::Fraction => (100.0 * size, "%"),
        Unit::Number => (size, ""),
        Unit::Count | Unit::Bytes => return metric(name).show(size),
    };
    let decimals = if size < 1e-9 { 0.0 } else { 1.0 - size.log10().floor() };
    format!("{size:.*}{unit}", decimals as usize)
}

#[cfg(test)]
#[test]
fn digits_follow_the_spread() {
    for (name, mean, deviation, expected) in [
        ("eval.loss", 2.34567, 0.0412, "2.35 ± 0.04"),
        ("eval.loss", 2.34567, 0.00123, "2.3457 ± 0.0012"),
        ("eval.loss", 2.34567, 0.0, "2.346"),
        ("eval.accuracy", 0.41234, 0.0052, "41.2% ± 0.5%"),
        ("perf.tokens_per_second", 123_456.0, 4321.0, "123000 ± 4000"),
    ] {
        assert_eq!(Score { mean, deviation: Some(deviation), count: 3 }.show(name), expected);
    }
}
