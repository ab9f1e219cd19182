//! Repeated timings of plain and speculative decoding (the two sides) on the same prompts, and the uncertainty of
//! their ratio.

/// For each prompt, the seconds of both sides in each pass.
pub struct Timings(Vec<Vec<[f64; 2]>>);

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

/// The 97.5th percentile of Student's t, within 3%.
fn student_t(degrees: usize) -> f64 {
    let degrees = degrees as f64;
    1.96 + 2.37 / degrees + 1.6 / degrees.powi(2) + 6.8 / degrees.powi(3)
}

impl Timings {
    pub fn new(prompts: usize) -> Self {
        Self(vec![Vec::new(); prompts])
    }

    pub fn push(&mut self, prompt: usize, seconds: [f64; 2]) {
        self.0[prompt].push(seconds);
    }

    /// A prompt's typical seconds for each side. The two ran back to back in each pass, so their ratio is steadier
    /// than either.
    fn typical(passes: &[[f64; 2]]) -> [f64; 2] {
        let first = median(passes.iter().map(|pass| pass[0]).collect()).unwrap_or(0.0);
        [first, first * median(passes.iter().map(|pass| pass[1] / pass[0]).collect()).unwrap_or(0.0)]
    }

    /// The seconds that each side takes for all the prompts.
    pub fn totals(&self) -> [f64; 2] {
        [0, 1].map(|side| self.0.iter().map(|passes| Self::typical(passes)[side]).sum())
    }

    /// Half the width of the 95% interval of the logarithm of their ratio. It needs at least two passes.
    pub fn margin(&self) -> f64 {
        let total = self.totals()[1];
        let mut variance = 0.0;
        for passes in &self.0 {
            let ratios = Vec::from_iter(passes.iter().map(|pass| (pass[1] / pass[0]).ln()));
            let count = ratios.len() as f64;
            let mean = ratios.iter().sum::<f64>() / count;
            let spread = ratios.iter().map(|ratio| (ratio - mean).powi(2)).sum::<f64>() / (count - 1.0);
            variance += (Self::typical(passes)[1] / total).powi(2) * spread / count;
        }
        student_t(self.0.iter().map(|passes| passes.len() - 1).sum()) * variance.sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Key;

    #[test]
    fn the_percentiles_are_those_of_the_tables() {
        for (degrees, expected) in [(1, 12.706), (2, 4.303), (4, 2.776), (8, 2.306), (60, 2.0)] {
            assert!((student_t(degrees) / expected - 1.0).abs() < 0.03, "{degrees}: {}", student_t(degrees));
        }
    }

    #[test]
    fn the_interval_holds_the_true_ratio_though_the_machines_speed_drifts() {
        let holds = |trial: &usize| {
            let mut timings = Timings::new(8);
            for (pass, prompt) in (0..2).flat_map(|pass| (0..8).map(move |prompt| (pass, prompt))) {
                let noise = |draw| Key::new(0).with(*trial).with(pass).with(prompt).with(draw).uniform();
                let slowness = (1.0 + noise(0)) * (1 + prompt) as f64;
                timings.push(
                    prompt,
                    [slowness * (1.0 + 0.2 * noise(1)), 0.5 * slowness * (1.0 + 0.2 * noise(2))],
                );
            }
            let [plain, drafted] = timings.totals();
            assert!(timings.margin() < 0.15);
            (plain / drafted / 2.0).ln().abs() <= timings.margin()
        };
        assert!((180..200).contains(&(0..200).filter(holds).count()));
    }
}
