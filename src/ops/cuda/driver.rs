//! What ops ask of a GPU: memory, launches and matmuls, all in one queue.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};

#[derive(Debug, Clone, serde::Serialize)]
pub struct DeviceInfo {
    pub ordinal: usize,
    pub name: String,
    /// As in `sm_90`.
    pub architecture: u32,
    pub memory_bytes: u64,
}

pub trait Driver: Send + Sync {
    fn device(&self) -> &Device;
    /// As in `sm_90`.
    fn architecture(&self) -> u32;
    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor>;
    /// Copies a contiguous host tensor of f32, bf16 or u32.
    fn send(&self, tensor: &Tensor) -> Result<Tensor>;
    fn launch(&self, module: Module, name: &'static str, grid: Grid, arguments: &[Argument]) -> Result<()>;
    fn gemm(&self, gemm: &Gemm) -> Result<()>;
    fn memory(&self) -> Result<DeviceMemory>;
}

#[derive(Debug, Clone, Copy)]
pub struct DeviceMemory {
    pub total_bytes: u64,
    /// With what the allocator holds and nothing uses.
    pub free_bytes: u64,
    /// The most that the allocator has held.
    pub peak_bytes: u64,
}

/// What is checked against its reference as one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Op {
    Linear,
    Fp8,
    Int8,
    Norms,
    Activations,
    Rope,
    Rows,
    Attention,
    Losses,
    Sampling,
    Experts,
    DeltaNet,
    LinearAttention,
    Oscillators,
    Updates,
    Muon,
}

/// The sizes that `tiles.cuh` explains.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub dim: usize,
    pub rows: usize,
    pub step: usize,
    pub buffers: usize,
    /// Whether it uses Hopper's matmuls, which need the target `sm_90a`.
    pub warpgroups: bool,
}

/// A file of `kernels/`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    Activation,
    Attention(Tiling),
    Conv,
    /// With the numbers of a line that each lane keeps, as `scan.cuh` explains.
    DeltaNet {
        held: usize,
    },
    Experts,
    LinearAttention {
        held: usize,
    },
    Norm,
    Objective,
    /// With so many of them in each lane of a warp.
    Oscillators {
        held: usize,
    },
    Rope,
    Rows,
    Sampling,
    Update,
}

impl Source {
    /// The op whose check covers its kernels. Those of quantised weights and of Muon have further ones.
    pub fn op(self) -> Op {
        match self {
            Self::Activation => Op::Activations,
            Self::Attention(_) => Op::Attention,
            Self::Conv | Self::DeltaNet { .. } => Op::DeltaNet,
            Self::Experts => Op::Experts,
            Self::LinearAttention { .. } => Op::LinearAttention,
            Self::Norm => Op::Norms,
            Self::Objective => Op::Losses,
            Self::Oscillators { .. } => Op::Oscillators,
            Self::Rope => Op::Rope,
            Self::Rows => Op::Rows,
            Self::Sampling => Op::Sampling,
            Self::Update => Op::Updates,
        }
    }
}

macro_rules! file {
    ($name:literal) => {
        ($name, include_str!(concat!("../../../kernels/", $name)))
    };
}

pub const HEADERS: [(&str, &str); 6] = [
    file!("common.cuh"),
    file!("intrinsics.cuh"),
    file!("scan.cuh"),
    file!("softmax.cuh"),
    file!("tile_matmuls.cuh"),
    file!("tiles.cuh"),
];

/// What is compiled as one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Module {
    pub source: Source,
    pub real: DType,
}

impl Module {
    /// Its name and its text.
    pub fn file(self) -> (&'static str, &'static str) {
        match self.source {
            Source::Activation => file!("activation.cu"),
            Source::Attention(_) => file!("attention.cu"),
            Source::Conv => file!("conv.cu"),
            Source::DeltaNet { .. } => file!("delta_net.cu"),
            Source::Experts => file!("experts.cu"),
            Source::Norm => file!("norm.cu"),
            Source::Objective => file!("objective.cu"),
            Source::Rope => file!("rope.cu"),
            Source::Rows => file!("rows.cu"),
            Source::LinearAttention { .. } => file!("linear_attention.cu"),
            Source::Oscillators { .. } => file!("oscillators.cu"),
            Source::Sampling => file!("sampling.cu"),
            Source::Update => file!("update.cu"),
        }
    }

    pub fn options(self) -> Vec<String> {
        let real = if self.real == DType::BF16 { "bf16" } else { "float" };
        let mut options = vec!["-std=c++17".into(), format!("-DREAL={real}")];
        let sizes = match self.source {
            Source::Attention(Tiling { dim, rows, step, buffers, warpgroups }) => vec![
                ("DIM", dim),
                ("ROWS", rows),
                ("STEP", step),
                ("BUFFERS", buffers),
                ("WARPGROUPS", warpgroups.into()),
            ],
            Source::DeltaNet { held } | Source::LinearAttention { held } | Source::Oscillators { held } => {
                vec![("HELD", held)]
            }
            _ => Vec::new(),
        };
        options.extend(sizes.into_iter().map(|(name, size)| format!("-D{name}={size}")));
        options
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Grid {
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

/// The numbers that a thread moves at once, as in `common.cuh`.
pub const PACK: usize = 8;
/// The lanes that share a line of a recurrent state, and the lines of a block, as in `scan.cuh`.
pub const LINE_LANES: usize = 8;
const BLOCK_LINES: usize = 16;
const BLOCK: usize = 256;

impl Grid {
    pub fn blocks(blocks: usize) -> Self {
        Self { blocks, threads: BLOCK, shared_bytes: 0 }
    }

    pub fn threads(count: usize) -> Self {
        Self::blocks(count.div_ceil(BLOCK))
    }

    pub fn warps(count: usize) -> Self {
        Self::threads(count * 32)
    }

    /// For a kernel's `Place`.
    pub fn packs(rows: usize, width: usize) -> Self {
        Self::threads(rows * width.div_ceil(PACK))
    }

    /// For a kernel's `Columns`.
    pub fn columns(groups: usize, width: usize) -> Self {
        Self::blocks(groups * width.div_ceil(32 * PACK))
    }

    /// For a kernel's `LinePlace`.
    pub fn lines(states: usize, lines: usize) -> Self {
        Self { threads: BLOCK_LINES * LINE_LANES, ..Self::blocks(states * lines.div_ceil(BLOCK_LINES)) }
    }

    /// A block for each row, no larger than the row can feed.
    pub fn rows(rows: usize, width: usize) -> Self {
        Self { threads: width.div_ceil(4 * PACK).next_multiple_of(32).min(512), ..Self::blocks(rows) }
    }
}

#[derive(Clone, Copy)]
pub enum Argument<'a> {
    /// Contiguous, or a null pointer. A kernel may write to it, and then every clone of it sees that.
    Tensor(Option<&'a Tensor>),
    /// The same for a matrix whose rows may be padded. The kernel is told their [`pitch`].
    Padded(Option<&'a Tensor>),
    Integer(i64),
    Float(f32),
}

/// The distance between a matrix's rows.
pub fn pitch(matrix: &Tensor) -> Result<usize> {
    match (matrix.dims(), matrix.stride()) {
        (&[_, width], &[rows, columns]) if columns == 1 || width == 1 => Ok(rows.max(width)),
        _ => bail!("the rows of {matrix:?} are not contiguous"),
    }
}

macro_rules! convert {
    ($($type:ty: $value:ident => $argument:expr),*) => {$(
        impl<'a> From<$type> for Argument<'a> {
            fn from($value: $type) -> Self {
                $argument
            }
        }
    )*};
}
convert! {
    &'a Tensor: tensor => Self::Tensor(Some(tensor)),
    &'a Option<Tensor>: tensor => Self::Tensor(tensor.as_ref()),
    Option<&'a Tensor>: tensor => Self::Tensor(tensor),
    usize: count => Self::Integer(count as i64),
    bool: flag => Self::Integer(flag.into()),
    f32: value => Self::Float(value),
    f64: value => Self::Float(value as f32)
}

macro_rules! arguments {
    ($($value:expr),* $(,)?) => {
        &[$($crate::ops::cuda::driver::Argument::from($value)),*]
    };
}
pub(super) use arguments;

/// `C (+)= A·B` as BLAS puts it: in column-major matrices, with C of `m × n`, for `batch` of them end to end.
pub struct Gemm {
    pub a: Operand,
    pub b: Operand,
    pub c: Operand,
    pub sizes: [usize; 3],
    pub batch: usize,
    pub add: bool,
}

pub struct Operand {
    /// A view, which starts at the first number.
    pub memory: Tensor,
    pub transposed: bool,
    /// The distance between the stored matrix's columns, and between the matrices of a batch.
    pub leading: usize,
    pub stride: usize,
}

impl Operand {
    /// Read by columns, a row-major matrix is its own transpose.
    fn transpose_of(matrix: &Tensor) -> Result<Self> {
        let (&[.., rows, columns], &[.., down, across]) = (matrix.dims(), matrix.stride()) else {
            bail!("matmul: {matrix:?} is no matrix")
        };
        let transposed = columns > 1 && across != 1;
        let (leading, lines, length) =
            if transposed { (across, columns, rows) } else { (down, rows, columns) };
        if (transposed && rows > 1 && down != 1) || (lines > 1 && leading < length) {
            bail!("matmul: neither the rows nor the columns of {matrix:?} are contiguous");
        }
        let stride = if matrix.rank() == 3 { matrix.stride()[0] } else { 0 };
        Ok(Self { memory: matrix.clone(), transposed, leading: leading.max(length), stride })
    }
}

impl Gemm {
    /// The row-major `out (+)= left · right` is `outᵀ (+)= rightᵀ · leftᵀ`. `None` if there is nothing to do.
    pub fn new(out: &Tensor, left: &Tensor, right: &Tensor, add: bool) -> Result<Option<Self>> {
        let shape = |tensor: &Tensor| match *tensor.dims() {
            [rows, columns] => Ok([1, rows, columns]),
            _ => tensor.dims3().map(Into::into),
        };
        let [batch, rows, columns] = shape(out)?;
        let depth = shape(left)?[2];
        if [shape(left)?, shape(right)?] != [[batch, rows, depth], [batch, depth, columns]]
            || left.dtype() != right.dtype()
            || (depth == 0 && !add)
        {
            bail!("matmul: {left:?} times {right:?} does not fit {out:?}");
        } else if out.elem_count() * depth == 0 {
            return Ok(None);
        }
        let a = Operand::transpose_of(right)?;
        let b = Operand::transpose_of(left)?;
        let c = Operand::transpose_of(out)?;
        if c.transposed {
            bail!("matmul: the rows of {out:?} are not contiguous");
        }
        Ok(Some(Self { a, b, c, sizes: [columns, rows, depth], batch, add }))
    }
}
