//! From HLO's computations to the graph's blocks. Calls are inlined, and tuples taken apart.

use std::{cell::Cell, collections::HashMap, rc::Rc};

use prost::Message;
use zmlc_runtime::Bytes;

use super::{
    literal,
    proto::{Computation, Hlo, Instruction, Module, TUPLE, Type},
};
use crate::{
    error::{Fault, ensure, refuse},
    intern,
    ir::{Block, Graph, Node, Op, Place, Region, ValueId},
    passes::{Builder, verify},
};

/// How deep calls, loops and branches may lie within each other.
const DEEPEST: usize = 64;

/// The most instructions once all calls are inlined, which can double their count at each level.
const LONGEST: usize = 1 << 21;

#[derive(Clone)]
pub(super) enum Value {
    Array(ValueId),
    Tuple(Rc<[Value]>),
}

impl Value {
    /// New values of the block.
    pub fn declare(block: &mut Block, ty: &Type) -> Result<Value, Fault> {
        if ty.element == TUPLE {
            let parts = ty.tuple.iter().map(|part| Value::declare(block, part));
            return Ok(Value::Tuple(parts.collect::<Result<_, _>>()?));
        }
        Ok(Value::Array(block.value(intern::shape(literal::shape(ty)?))))
    }

    pub fn arrays(&self) -> Vec<ValueId> {
        match self {
            &Value::Array(id) => vec![id],
            Value::Tuple(parts) => parts.iter().flat_map(Value::arrays).collect(),
        }
    }

    /// The same tuples around other arrays, which are asked for in order.
    pub fn map(&self, replace: &mut impl FnMut(ValueId) -> ValueId) -> Value {
        match self {
            &Value::Array(id) => Value::Array(replace(id)),
            Value::Tuple(parts) => Value::Tuple(parts.iter().map(|it| it.map(replace)).collect()),
        }
    }
}

pub(super) fn lift(hlo: Bytes) -> Result<Graph, Fault> {
    let module = Hlo::decode(hlo).map_err(|error| Fault(error.to_string()))?.module;
    let computations = module.computations.iter().map(|it| (it.id, it)).collect();
    let lifter = Lifter { computations, depth: Cell::new(0), length: Cell::new(0) };
    let main = lifter.function(module.entry)?;
    let (aliases, location) = (aliases(&module, &main)?, Place::Label("main"));
    let graph = Graph {
        step_tokens: None,
        main,
        aliases,
        functions: Vec::new(),
        plan: None,
        deriving: Default::default(),
        products: Default::default(),
        ranges: Default::default(),
        location,
    };
    verify(&graph)?;
    Ok(graph)
}

/// A donor goes to the first result of its type that has no other, as XLA would give it.
fn aliases(module: &Module, main: &Block) -> Result<Vec<Option<usize>>, Fault> {
    let (mut aliases, mut taken) =
        (vec![None; main.arguments.len()], vec![false; main.results.len()]);
    for alias in &module.aliases.entries {
        let (input, output) =
            (alias.parameter as usize, *alias.result.first().unwrap_or(&0) as usize);
        ensure!(input < aliases.len() && output < taken.len(), "it donates what it does not have");
        (aliases[input], taken[output]) = (Some(output), true);
    }
    let mut free: HashMap<_, Vec<usize>> = HashMap::new();
    for output in (0..taken.len()).rev().filter(|&output| !taken[output]) {
        free.entry(main.types[main.results[output]]).or_default().push(output);
    }
    for input in module.donors.entries.iter().map(|donor| donor.parameter as usize) {
        ensure!(input < aliases.len(), "it donates what it does not have");
        let outputs = free.get_mut(main.types[main.arguments[input]]);
        aliases[input] = aliases[input].or_else(|| outputs?.pop());
    }
    Ok(aliases)
}

pub(super) struct Lifter<'a> {
    computations: HashMap<i64, &'a Computation>,
    depth: Cell<usize>,
    length: Cell<usize>,
}

/// An instruction, and the block that it is being lifted into.
pub(super) struct Site<'a> {
    pub lifter: &'a Lifter<'a>,
    pub block: &'a mut Block,
    pub instruction: &'a Instruction,
    pub operands: Vec<Value>,
}

impl<'a> Lifter<'a> {
    fn computation(&self, id: i64) -> Result<&'a Computation, Fault> {
        self.computations.get(&id).copied().ok_or_else(|| Fault("a computation is missing".into()))
    }

    /// A block whose arguments are the arrays in the computation's parameters.
    pub fn function(&self, id: i64) -> Result<Block, Fault> {
        let instructions = self.computation(id)?.instructions.iter();
        let mut parameters: Vec<_> = instructions.filter(|it| it.opcode == "parameter").collect();
        parameters.sort_by_key(|it| it.parameter);
        let mut block = Block::default();
        let arguments = parameters.iter().map(|it| Value::declare(&mut block, &it.shape));
        let arguments = arguments.collect::<Result<Vec<_>, _>>()?;
        block.arguments = arguments.iter().flat_map(Value::arrays).collect();
        block.results = self.inline(&mut block, id, &arguments)?.arrays();
        Ok(block)
    }

    fn inline(&self, block: &mut Block, id: i64, arguments: &[Value]) -> Result<Value, Fault> {
        let Computation { instructions, root, .. } = self.computation(id)?;
        self.depth.set(self.depth.get() + 1);
        self.length.set(self.length.get() + instructions.len());
        ensure!(self.depth.get() <= DEEPEST, "calls and loops lie more than {DEEPEST} deep");
        ensure!(self.length.get() <= LONGEST, "it has over {LONGEST} ops once calls are inlined");

        // The upper half of an id, where there is one, names the computation.
        let mut values: HashMap<u32, Value> = HashMap::new();
        let missing = || Fault("an operand is missing".into());
        for instruction in instructions {
            let operands = instruction.operands.iter().map(|&id| values.get(&(id as u32)).cloned());
            let operands: Vec<Value> = operands.collect::<Option<_>>().ok_or_else(missing)?;
            let value = match (&*instruction.opcode, &operands[..], &instruction.callees[..]) {
                ("parameter", ..) => {
                    arguments.get(instruction.parameter as usize).cloned().ok_or_else(missing)?
                }
                ("tuple", ..) => Value::Tuple(operands.into()),
                ("get-tuple-element", [Value::Tuple(parts)], _) => {
                    parts.get(instruction.tuple_index as usize).cloned().ok_or_else(missing)?
                }
                ("call", _, &[callee]) => self.inline(block, callee, &operands)?,
                ("while", ..) => Site { lifter: self, block, instruction, operands }.repeat()?,
                ("conditional", ..) => {
                    Site { lifter: self, block, instruction, operands }.branch()?
                }
                (opcode, ..) => {
                    let blame = |Fault(problem)| {
                        Fault(format!("{opcode} `{}`: {problem}", name(instruction).escape_debug()))
                    };
                    Site { lifter: self, block, instruction, operands }.lift().map_err(blame)?
                }
            };
            values.insert(instruction.id as u32, value);
        }
        self.depth.set(self.depth.get() - 1);
        values.remove(&(*root as u32)).ok_or_else(missing)
    }
}

/// What the exporter called it, or else XLA.
fn name(instruction: &Instruction) -> &str {
    let given = &instruction.metadata.op_name;
    if given.is_empty() { &instruction.name } else { given }
}

impl Site<'_> {
    /// Only an exporter's names are kept, which repeat, since a label is never freed.
    fn place(&self) -> Place {
        let Instruction { metadata, opcode, .. } = self.instruction;
        let label = if metadata.op_name.is_empty() { opcode } else { &metadata.op_name };
        Place::Label(intern::text(label.clone()))
    }

    pub fn build(&mut self) -> Builder<'_> {
        let location = self.place();
        Builder { types: &mut self.block.types, nodes: &mut self.block.nodes, location }
    }

    pub fn sizes(&self, value: ValueId) -> Vec<usize> {
        self.block.types[value].sizes().collect()
    }

    /// Those in all the operands.
    pub fn arrays(&self) -> Vec<ValueId> {
        self.operands.iter().flat_map(Value::arrays).collect()
    }

    pub fn exactly<const N: usize>(&self) -> Result<[ValueId; N], Fault> {
        let Ok(arrays) = self.arrays().try_into() else { refuse!("it should have {N} operands") };
        Ok(arrays)
    }

    /// Appends a node with the instruction's results, and a region for each computation that it calls.
    pub fn emit(&mut self, op: Op, operands: Vec<ValueId>) -> Result<Value, Fault> {
        let region = |&id| Ok(Region { block: self.lifter.function(id)?, captured: Vec::new() });
        let regions = self.instruction.callees.iter().map(region).collect::<Result<_, Fault>>()?;
        let value = Value::declare(self.block, &self.instruction.shape)?;
        self.push(op, operands, value.arrays(), regions);
        Ok(value)
    }

    pub fn push(
        &mut self,
        op: Op,
        operands: Vec<ValueId>,
        results: Vec<ValueId>,
        regions: Vec<Region>,
    ) {
        let location = self.place();
        self.block.nodes.push(Node { op, operands, results, regions, location });
    }
}
