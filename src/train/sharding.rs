//! A recurrent state as the ranks hold it, each its own rows, and as a checkpoint does, whole.

use candle_core::Device;

use crate::distributed::Ranks;
use crate::error::Result;
use crate::nn::RecurrentState;

/// All ranks' state, with `rows` for each.
pub fn gather(ranks: &Ranks, own: &RecurrentState, rows: usize) -> Result<RecurrentState> {
    if ranks.world_size == 1 {
        return Ok(own.clone());
    }
    // The main rank has the first samples, so it has every tensor that another has.
    let shapes = own.0.iter().map(|(name, held)| (name.clone(), held.dims().to_vec()));
    let each = ranks.broadcast(Vec::from_iter(shapes))?.into_iter().map(|(name, shape)| {
        let held = own.read(&name, &[&[rows], &shape[1..]].concat(), &Device::Cpu)?;
        let all = held.pad_with_zeros(0, ranks.rank * rows, (ranks.world_size - 1 - ranks.rank) * rows)?;
        ranks.all_reduce(std::slice::from_ref(&all)).map(|()| (name, all))
    });
    each.collect::<Result<_>>().map(RecurrentState)
}

/// This rank's part of that.
pub fn shard(ranks: &Ranks, all: RecurrentState, rows: usize) -> Result<RecurrentState> {
    if ranks.world_size == 1 {
        return Ok(all);
    }
    let each = all.0.iter().map(|(name, held)| {
        let padded =
            all.read(name, &[&[rows * ranks.world_size], &held.dims()[1..]].concat(), &Device::Cpu)?;
        Ok((name.clone(), padded.narrow(0, ranks.rank * rows, rows)?))
    });
    each.collect::<Result<_>>().map(RecurrentState)
}
