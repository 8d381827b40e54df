//! The operations, each with what it needs besides its operands and the types of its results.

use std::hash::{Hash, Hasher};

use zmlc_kernel_abi::{
    Activation, Cell, Description, Encoding, RopeLayout, StatefulCall, StepLayout, TreesCall,
};
use zmlc_runtime::{Array, DType, Size, internal::Rule, shapes::Quantization};

use super::{Binary, Compare, SizeOp, Unary};

/// Operands and regions come in StableHLO's order.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Constant(Array),
    Iota {
        axis: usize,
    },
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    /// Of the condition, the value where it holds, and the other.
    Select,
    /// Of the lower bound, the value and the upper bound.
    Clamp,
    Convert,
    Bitcast,
    ReducePrecision {
        exponent_bits: u8,
        mantissa_bits: u8,
    },
    /// Applies its region to each position.
    Map,
    Reshape,
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Transpose {
        order: Vec<usize>,
    },
    /// Axis `i` of the operand is axis `places[i]` of the result. They need not ascend.
    Broadcast {
        places: Vec<usize>,
    },
    Slice {
        starts: Vec<usize>,
        limits: Vec<usize>,
        steps: Vec<usize>,
    },
    /// Of an array and a start for each axis.
    DynamicSlice,
    /// Of an array, the update and a start for each axis.
    DynamicUpdate,
    /// Of an array and a scalar.
    Pad {
        low: Vec<i64>,
        high: Vec<i64>,
        interior: Vec<usize>,
    },
    Reverse {
        axes: Vec<usize>,
    },
    Concat {
        axis: usize,
    },
    /// Of an array and indices.
    Gather(Box<Addressing>),
    /// Of arrays, indices and an update for each array, which its region combines with what is there.
    Scatter(Box<Addressing>),
    Dot(Dot),
    /// Of the input and the filter.
    Conv(Conv),
    /// Of the inputs, then an initial value for each. Its region combines them.
    Reduce {
        axes: Vec<usize>,
    },
    /// Likewise, with a window along every axis.
    ReduceWindow(Vec<WindowAxis>),
    /// Of an array, a value for each window, and an initial value.
    SelectAndScatter(Vec<WindowAxis>),
    /// Stable, by the comparison in its region.
    Sort {
        axis: usize,
    },
    /// The largest values along the last axis, and their positions.
    TopK,
    /// Over as many last axes as the signal has `lengths`.
    Fft {
        kind: Fft,
        lengths: Vec<usize>,
    },
    /// Gives the lower factor.
    Cholesky,
    TriangularSolve {
        left: bool,
        lower: bool,
        unit_diagonal: bool,
        matrix: Orientation,
    },
    /// From a Threefry state to the next one and random integers.
    RandomBits,
    /// Its regions are the condition and the body.
    While,
    If,
    Case,
    Barrier,
    Custom(Box<CustomCall>),
    Foreign(Box<Foreign>),
    /// Calls one of the graph's functions with its arguments, then its captures.
    Call {
        function: usize,
    },
    /// Passes on its last operand, and says that this is a known function of the others alone. So
    /// the ops before it are the portable decomposition, and a target may call a kernel instead.
    Composite(Composite),
    /// Of rows, a stack of matrices, perhaps in blocks, and the end of each one's rows: each row times its own.
    /// Only the region of [`Composite::Experts`] has it, and only a kernel computes it.
    Grouped(Option<Quantization>),
    Kernel(Box<KernelCall>),
    Size(SizeOp),
    Collective(Collective),
}

/// What the devices of a sharded program do together. Each group of them acts on its own.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Collective {
    /// The number of this one, as a u32.
    Device,
    /// Its region adds two terms.
    Sum(Vec<Vec<usize>>),
    /// Along the first axis.
    Gather(Vec<Vec<usize>>),
}

impl Op {
    /// Whether its operands all have the result's sizes, and each position depends on that of theirs alone.
    pub fn is_elementwise(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Unary(_)
                | Binary(_)
                | Compare(_)
                | Select
                | Clamp
                | Convert
                | ReducePrecision { .. }
                | Map
        )
    }

    /// Whether its regions are whole programs. Those of other ops are functions of scalars, which
    /// XLA cannot call out of.
    pub fn is_control_flow(&self) -> bool {
        matches!(self, Op::While | Op::If | Op::Case)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Precision {
    Default,
    High,
    Highest,
}

/// The result has the batch axes, then the left operand's other axes, then the right one's.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Dot {
    /// Of the left operand and of the right, in pairs.
    pub batch: [Vec<usize>; 2],
    /// Likewise.
    pub summed: [Vec<usize>; 2],
    pub precision: Precision,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Conv {
    /// The input's batch axis, its feature axis and its spatial axes.
    pub input: Vec<usize>,
    /// The filter's axis of outputs, its axis of inputs and its spatial axes.
    pub filter: Vec<usize>,
    /// As for the input.
    pub output: Vec<usize>,
    pub strides: Vec<usize>,
    /// Before and after each spatial axis, once it is spread.
    pub padding: Vec<[i64; 2]>,
    /// How far apart the input's elements lie.
    pub spread: Vec<usize>,
    /// How far apart the filter's taps lie.
    pub dilation: Vec<usize>,
    pub groups: usize,
    pub precision: Precision,
}

/// How a window moves along one axis. The fields mean what those of a [`Conv`] do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct WindowAxis {
    pub size: usize,
    pub stride: usize,
    pub padding: [i64; 2],
    pub dilation: usize,
    pub spread: usize,
}

impl WindowAxis {
    /// Along an axis that the window does not reach across.
    pub const STILL: WindowAxis =
        WindowAxis { size: 1, stride: 1, padding: [0; 2], dilation: 1, spread: 1 };

    /// In an open graph: from the start of an axis to each of its positions.
    pub const RUNNING: WindowAxis = WindowAxis { size: usize::MAX, ..WindowAxis::STILL };

    /// How often it fits into an axis of this size, which may come out below 0.
    pub fn outputs(&self, inputs: Size) -> Size {
        let span = (inputs - 1) * self.spread + 1 + self.padding[0] + self.padding[1];
        (span - (self.size - 1) * self.dilation - 1) / self.stride + 1
    }
}

impl Conv {
    /// Along one of its spatial axes, where its filter has so many taps.
    pub fn window(&self, at: usize, size: usize) -> WindowAxis {
        WindowAxis {
            size,
            stride: self.strides[at],
            padding: self.padding[at],
            dilation: self.dilation[at],
            spread: self.spread[at],
        }
    }
}

/// Which slices of an array some indices stand for. The last axis of the indices holds a slice's
/// coordinates. The slices have the other axes of the indices, then those that they keep of the array.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Addressing {
    /// The array's axis for each coordinate.
    pub addressed: Vec<usize>,
    /// Those of them that the slices do not keep.
    pub collapsed: Vec<usize>,
    /// Of the array and of the indices, in pairs. The slices do not keep the array's.
    pub batch: [Vec<usize>; 2],
    /// A slice's size along each axis of the array.
    pub extents: Vec<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Fft {
    Forward,
    Inverse,
    RealForward,
    RealInverse,
}

/// How a matrix is to be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Orientation {
    Plain,
    Transposed,
    Adjoint,
}

/// A call of a user's op.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct CustomCall {
    pub name: &'static str,
    pub version: u32,
    pub settings: Option<Setting>,
    /// Pairs of a result and the operand whose memory it is.
    pub in_place: Vec<(usize, usize)>,
    pub side_effects: bool,
}

/// What only an imported module holds, and is handed back to XLA as it came.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Foreign {
    /// Compares floats by their bits, so that NaN and -0 have places of their own.
    TotalOrder(Compare),
    /// As [`Op::RandomBits`], with Philox or else the algorithm that XLA prefers.
    RandomBits { philox: bool },
    /// Of the distribution's two parameters, and the result's sizes.
    Random { normal: bool },
    Call {
        target: String,
        api_version: i32,
        /// With version 4 of the API, an MLIR dictionary.
        config: String,
        /// Whether the target asks for row-major buffers.
        row_major: bool,
        /// As in a [`CustomCall`].
        in_place: Vec<(usize, usize)>,
        side_effects: bool,
    },
}

/// The attributes of a user's op, in a form that can be compared.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Setting {
    Bool(bool),
    Int(i128),
    /// The bits of an `f64`.
    Float(u64),
    Text(String),
    Ints(Vec<i64>),
    Floats(Array),
    Dictionary(Vec<(String, Setting)>),
}

/// A call of a CPU kernel.
#[derive(Debug, Clone)]
pub(crate) struct KernelCall {
    /// It is emitted as an operand before the node's own, so place `i + 1` in it is the node's operand `i`.
    pub description: Description,
    /// Pairs of a result and the node's operand whose memory it is.
    pub in_place: Vec<(usize, usize)>,
}

impl KernelCall {
    fn key(&self) -> (Vec<u8>, &[(usize, usize)]) {
        (self.description.encode(), &self.in_place)
    }
}

impl PartialEq for KernelCall {
    fn eq(&self, other: &KernelCall) -> bool {
        self.key() == other.key()
    }
}

impl Eq for KernelCall {}

impl Hash for KernelCall {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

/// What a [`Op::Composite`] computes. None of its values is empty. Floats are kept as their bits.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Composite {
    /// No function: its one operand, whose integers must keep a rule or else fail the call. `op` is
    /// for the message. Only a traced graph has these, and no pass sees them.
    Check {
        op: &'static str,
        rule: Rule,
    },
    /// The f32 values of interleaved blocks.
    Decode(Quantization),
    /// An input times a matrix, over the input's last axis and the matrix's columns. If it is
    /// `turned`, the result is only transposed. If it is `paired`, the matrix is bf16 and the input may become so.
    Product {
        turned: bool,
        paired: bool,
    },
    /// Of 8-bit tokens and an 8-bit matrix with a column for each output, then one zero point for
    /// the tokens, and one for the matrix or for each column.
    IntegerProduct,
    /// The f32 matrix of some bytes of codes, the scales of their blocks and perhaps their zero points.
    Blocks {
        bits: u8,
    },
    /// A matrix, given what the pack kernel made of it.
    Packed(Encoding),
    /// Of an f32 input.
    Activation(Activation),
    /// The last axis of an f32 input, with a weight and perhaps a bias.
    Norm {
        centered: bool,
        eps: u32,
    },
    /// Of an f32 input, cosines and sines.
    Rope(RopeLayout),
    /// Of the operands of its kernel's call, with the matrix as it is.
    Recurrent(Cell),
    /// As its kernel has it, like the next three: of a vector of bools.
    Positions,
    Suppression,
    Largest,
    Trees(TreesCall),
    /// The elements of a value that count, in their order, in the places where those of a second value count.
    Relaid,
    /// Of i32 or i64 ids and a table.
    LookUp {
        sizes: [usize; 2],
        blocks: Option<Quantization>,
    },
    /// Of queries, keys and values as `[batch..., heads, positions, features]`, the i32 starts if
    /// there is a window, and any masks. With `heads_inside`, the result has its positions before its heads.
    Attention {
        scale: u32,
        cap: Option<u32>,
        window: Option<u32>,
        heads_inside: bool,
    },
    /// Of an i32 start, the new rows and the cache.
    Write {
        axis: usize,
    },
    /// Of tokens, their choices and three stacks as they are stored. Its region gives the same from those, with [grouped](Op::Grouped) products.
    Experts,
    /// As the steps of a plan that have these names.
    Fp8Scales,
    Fp8,
    /// Each row along the first axis follows from the same row of each input, and from weights.
    Rowwise,
    /// Likewise for a decoder's recurrent layer, whose rows meet only through its state.
    Recurrence,
    /// A cache after a decoder's step. Of the new f32 rows, the cache, and the step's starts, with its counts and pages if it has any.
    Store,
    /// Of f32 queries, a cache's keys and values, the step's starts with its counts and pages if it has any, and any sinks.
    Step {
        layout: StepLayout,
        cache: DType,
        scoring: Scoring,
    },
    /// Of the operands of its kernel's call, and the states before it.
    Stateful(StatefulCall),
    /// The states after a layer, given its [result](Self::Stateful).
    States,
    /// Of what a user's op takes. Its region gives the same from those, by that op if it is bound.
    Optional,
}

/// What sets one decoder's step apart from another of its sizes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Scoring {
    pub scale: u32,
    pub cap: Option<u32>,
    pub window: u32,
    /// How many [stores](Composite::Store) of its own make the cache. With one, the keys are the values too.
    pub stores: u8,
    pub has_sinks: bool,
    /// Whether a sequence's tokens see the later ones of the step too.
    pub is_mutual: bool,
}
