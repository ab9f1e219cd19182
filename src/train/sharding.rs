//! Converts a recurrent state between each rank's own rows and the whole batch that a checkpoint stores.

use candle_core::Device;

use crate::distributed::Ranks;
use crate::error::Result;
use crate::nn::RecurrentState;

/// Concatenates the states of all ranks, which have `rows` each.
pub fn gather(ranks: &Ranks, own: &RecurrentState, rows: usize) -> Result<RecurrentState> {
    if ranks.world_size == 1 {
        return Ok(own.clone());
    }
    // The main rank has the first samples, so it has every tensor that another has.
    let shapes = own.0.iter().map(|(name, tensor)| (name.clone(), tensor.dims().to_vec()));
    let each = ranks.broadcast(Vec::from_iter(shapes))?.into_iter().map(|(name, shape)| {
        let tensor = own.read(&name, &[&[rows], &shape[1..]].concat(), &Device::Cpu)?;
        let all = tensor.pad_with_zeros(0, ranks.rank * rows, (ranks.world_size - 1 - ranks.rank) * rows)?;
        ranks.all_reduce(std::slice::from_ref(&all)).map(|()| (name, all))
    });
    each.collect::<Result<_>>().map(RecurrentState)
}

/// This rank's rows of a gathered state.
pub fn shard(ranks: &Ranks, all: RecurrentState, rows: usize) -> Result<RecurrentState> {
    if ranks.world_size == 1 {
        return Ok(all);
    }
    let each = all.0.iter().map(|(name, tensor)| {
        let padded =
            all.read(name, &[&[rows * ranks.world_size], &tensor.dims()[1..]].concat(), &Device::Cpu)?;
        Ok((name.clone(), padded.narrow(0, ranks.rank * rows, rows)?))
    });
    each.collect::<Result<_>>().map(RecurrentState)
}
