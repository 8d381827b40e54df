//! One custom call.
//!
//! Its first operand is a constant that holds a [`Description`]. Its other operands go in the order
//! of the fields that announce them.

#![allow(missing_docs)]

use crate::{CopyCall, SizedCall, StatefulCall, TreesCall};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{
    Activation, AttentionLayout, BlockCall, Byte, BytesCall, ConvCall, DotLayout, Encoding, Float,
    IntegerCall, IntegerMatrices, LinkedCall, MapCall, PackCall, PoolLayout, RecurrentCall,
    RopeLayout, StepLayout, WriteLayout,
};

/// The most outputs of one [`Call::Project`].
pub const BRANCHES: usize = 3;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Description {
    /// For each operand, its place among the custom call's own, where one that is used twice stands once.
    pub buffers: Vec<u8>,
    pub feeders: Vec<Feeder>,
    pub call: Call,
    /// Since version 2. Empty, or for each operand the bytes that it has of a buffer that it shares.
    /// Unless it is empty, it is encoded after the rest.
    #[serde(skip)]
    pub parts: Vec<Option<Range<usize>>>,
    /// Since version 6. If it is there, it is encoded last, after `parts` even if that is empty.
    #[serde(skip)]
    pub staging: Option<Staging>,
}

/// The size of the token that leads to a workspace.
pub const TOKEN_BYTES: usize = 8;

/// Which of a kernel's buffers lie in its program's workspace, and so are not among the custom call's own.
///
/// The custom call's last output is a token, which is the last operand of the next such call.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Staging {
    /// The size of the workspace.
    pub bytes: usize,
    /// The first call takes no token, and the last gives the workspace back.
    pub is_first: bool,
    pub is_last: bool,
    /// For each buffer after the description, its bytes of the workspace if it lies there.
    pub inputs: Vec<Option<Range<usize>>>,
    pub outputs: Vec<Option<Range<usize>>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Call {
    /// Takes the input, then the operands of the norm and of each branch.
    Project {
        norm: Option<NormCall>,
        branches: Vec<BranchCall>,
    },
    /// Takes the input, then the norm's operands.
    Norm(NormCall),
    /// Takes the queries, the keys and values or else the operands of `update`, the starts if it is
    /// causal, and the mask if there is one.
    Attention(Box<AttentionCall>),
    /// Takes the input, the cosines and the sines.
    Rope(RopeLayout),
    /// Takes the ids, then the table's operands.
    LookUp(MatrixCall),
    /// Takes the start and the new rows. Its output is the cache.
    Write(WriteLayout),
    /// Since version 2, as are the next three. Takes the left operand and the right.
    Dot(Box<DotLayout>),
    /// Lays out a filter or a matrix for this processor's kernels.
    Pack(Box<PackCall>),
    Conv(Box<ConvCall>),
    /// Takes the input.
    Pool(Box<PoolLayout>),
    /// Since version 3, as are the next five. Lays out matrices of bytes for this processor's kernels.
    PackIntegers(IntegerMatrices),
    Integer(Box<IntegerCall>),
    /// Takes f32 values, and gives the least and the greatest. Both are NaN if any is.
    Range,
    /// Takes bytes, and gives their values as f32.
    Widen(Byte),
    Blocks(BlockCall),
    /// Convolutions that each read the result of the one before. Takes the input, then their other operands.
    Convs(Vec<ConvCall>),
    /// Since version 4.
    Step(Box<StepCall>),
    /// Since version 5. A step whose scaled scores become `cap * tanh(score / cap)`.
    CappedStep(Box<StepCall>, f32),
    /// Since version 6, as are all below.
    Map(Box<MapCall>),
    /// A map without a fold, whose output is the low byte of each value. That must be whole, or NaN for 0.
    MapToBytes(Box<MapCall>),
    Bytes(Box<BytesCall>),
    Recurrent(RecurrentCall),
    /// Each has an output.
    LookUps(Vec<LookUpCall>),
    Linked(Box<LinkedCall>),
    /// Attention whose products may round their operands to bf16.
    NarrowAttention(Box<AttentionCall>),
    Sized(Box<SizedCall>),
    Copy(CopyCall),
    /// Takes bools. Its output is i32: how many are true, and then their positions.
    Positions,
    /// Of so many groups and boxes. It takes their f32 scores and corners, the most overlap, and the most boxes of a group as
    /// an i32. Its output lists the positions of those that non-maximum suppression keeps, likewise.
    Suppress([usize; 2]),
    Trees(TreesCall),
    /// Takes so many f32 rows of this length, and gives for each this many i32: the positions of its largest values, NaN first, and then zeros.
    Largest([usize; 3]),
    /// A step that may write fewer caches, and whose last operand may be sinks.
    WiderStep(Box<StepCall>, StepOptions),
    Stateful(StatefulCall),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct StepOptions {
    pub cap: Option<f32>,
    /// How many caches it writes. With one, the keys are the values too. With none, it takes both caches in the place of the new rows.
    pub stores: u8,
    /// Whether each head has an f32 score that takes a share of the softmax, and has no value.
    pub has_sinks: bool,
    /// Whether a sequence's tokens see the later ones of this step too. It must have pages.
    pub is_mutual: bool,
}

/// Takes an array that holds the ids, then the table's operands.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct LookUpCall {
    pub table: MatrixCall,
    /// Whether the array is of i64, and not of i32.
    pub is_wide: bool,
    /// Where the first lies in it, their count, and the distance between them.
    pub ids: [usize; 3],
}

/// A product whose result is only the input of the next feeder, or of the [`Call::Project`] after
/// the last. The custom call's last output is room for two such results.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Feeder {
    pub norm: Option<NormCall>,
    pub branch: BranchCall,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct NormCall {
    pub centered: bool,
    pub eps: f32,
    pub weight: Float,
    pub bias: Option<Float>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct BranchCall {
    pub affine: AffineCall,
    pub activation: Option<Activation>,
    pub factor: Option<AffineCall>,
    pub residual: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct AffineCall {
    pub matrix: MatrixCall,
    pub bias: Option<Float>,
}

/// One matrix of an operand that holds one or more.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct MatrixCall {
    pub encoding: Encoding,
    pub sizes: [usize; 2],
    /// Which of them. `None` means that the next operand says, and is moved to the nearest there is.
    pub layer: Option<usize>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct AttentionCall {
    pub layout: AttentionLayout,
    pub keys: Float,
    pub values: Float,
    pub update: Option<UpdateCall>,
    pub scale: f32,
    pub window: Option<u32>,
    pub mask: Option<MaskCall>,
}

/// What a decoder does before it attends. The two caches become the second and third outputs.
///
/// It takes the queries' cosines and sines, the start and new rows of the keys, their cosines and
/// sines, and the start and new rows of the values. If anything rotates, a fourth output is room for it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct UpdateCall {
    /// Of the queries and of the new keys.
    pub ropes: [Option<RopeLayout>; 2],
    /// Of the keys and of the values.
    pub writes: [WriteLayout; 2],
}

/// A decoder's causal attention, with the rotations and the update of its cache before it.
///
/// It takes the queries and the new keys, each followed by its cosines and sines if it rotates, the
/// new values, and each sequence's first position. With pages, each sequence's count of tokens and
/// its row of pages follow. The two caches become the second and third outputs. If anything
/// rotates, a fourth output is room for it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct StepCall {
    pub layout: StepLayout,
    pub cache: Float,
    /// Of the queries and of the new keys.
    pub ropes: [Option<RopeLayout>; 2],
    pub scale: f32,
    pub window: u32,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct MaskCall {
    /// Whether it holds f32 to add, and not bools.
    pub added: bool,
    pub strides: [usize; 4],
}

impl Description {
    /// One whose operands are whole buffers of its own custom call.
    pub fn new(buffers: Vec<u8>, feeders: Vec<Feeder>, call: Call) -> Description {
        Description { buffers, feeders, call, parts: Vec::new(), staging: None }
    }

    pub fn encode(&self) -> Vec<u8> {
        let bytes = match &self.staging {
            Some(staging) => postcard::to_allocvec(&(self, &self.parts, staging)),
            None if self.parts.is_empty() => postcard::to_allocvec(self),
            None => postcard::to_allocvec(&(self, &self.parts)),
        };
        bytes.expect("a description is plain data of known lengths")
    }

    /// `None` unless `bytes` are those of a description.
    pub fn decode(bytes: &[u8]) -> Option<Description> {
        let (mut description, mut rest) = postcard::take_from_bytes::<Description>(bytes).ok()?;
        if !rest.is_empty() {
            (description.parts, rest) = postcard::take_from_bytes(rest).ok()?;
        }
        if !rest.is_empty() {
            description.staging = Some(postcard::from_bytes(rest).ok()?);
        }
        Some(description)
    }

    /// The least version that serves it.
    pub fn version(&self) -> u32 {
        let call = match &self.call {
            Call::Project { branches, .. } => {
                branches.iter().map(BranchCall::version).fold(1, u32::max)
            }
            Call::LookUp(table) => table.encoding.version(),
            Call::Norm(_) | Call::Attention(_) | Call::Rope(_) | Call::Write(_) => 1,
            Call::Dot(_) | Call::Pool(_) => 2,
            Call::Pack(call) => call.filter.version(),
            Call::Conv(call) => call.layout.filter.version(),
            Call::Convs(calls) => {
                calls.iter().map(|it| it.layout.filter.version()).fold(3, u32::max)
            }
            Call::PackIntegers(_)
            | Call::Integer(_)
            | Call::Range
            | Call::Widen(_)
            | Call::Blocks(_) => 3,
            Call::Step(_) => 4,
            Call::CappedStep(..) => 5,
            Call::Map(_)
            | Call::MapToBytes(_)
            | Call::Bytes(_)
            | Call::Recurrent(_)
            | Call::LookUps(_)
            | Call::Linked(_)
            | Call::NarrowAttention(_)
            | Call::Sized(_)
            | Call::Copy(_)
            | Call::Positions
            | Call::Suppress(_)
            | Call::Largest(_)
            | Call::WiderStep(..)
            | Call::Stateful(_)
            | Call::Trees(_) => 6,
        };
        let parts = self.staging.as_ref().map_or(if self.parts.is_empty() { 1 } else { 2 }, |_| 6);
        self.feeders.iter().map(|feeder| feeder.branch.version()).fold(call.max(parts), u32::max)
    }
}

impl BranchCall {
    fn version(&self) -> u32 {
        let matrices =
            [self.affine].into_iter().chain(self.factor).map(|it| it.matrix.encoding.version());
        matrices.chain(self.activation.map(Activation::version)).fold(1, u32::max)
    }
}
