//! Thirty-two threads that go through the code together.

use std::array::from_fn;

use crate::{
    Fault, LANES, Lanes,
    code::{Code, Instruction, Operand, Step},
    memory::{Memory, Threads},
    tensor,
};

pub struct Warp {
    /// The index of its next step.
    pub next: usize,
    block: usize,
    index: usize,
    registers: Vec<Lanes>,
}

impl Warp {
    pub fn new(index: usize, registers: usize) -> Warp {
        Warp { next: 0, block: 0, index, registers: vec![[0; LANES]; registers] }
    }

    /// A register that nothing has written is NaN, and no address.
    pub fn restart(&mut self, block: usize) {
        (self.next, self.block) = (0, block);
        self.registers.fill([u64::MAX; LANES]);
    }

    /// Until just past a barrier or the end.
    pub fn run(&mut self, code: &Code<'_>, memory: &mut Memory<'_>) -> Result<(), Fault> {
        memory.warp_barrier();
        let mut given = Vec::new();
        loop {
            let step = &code.steps[self.next];
            self.next += 1;
            given.clear();
            given.extend(step.operands.iter().map(|&it| self.read(it)));
            let active = step
                .guard
                .map_or([true; LANES], |(at, wanted)| self.registers[at].map(|it| it == wanted));
            match step.instruction {
                Instruction::Barrier => return Ok(()),
                Instruction::Branch if active == [true; LANES] => {
                    self.next = code.labels[&given[0][0]]
                }
                Instruction::Branch if active == [false; LANES] => {}
                Instruction::Branch => return Err("a branch splits a warp".into()),
                _ => self.execute(step, &given, active, memory)?,
            }
        }
    }

    fn read(&self, operand: Operand) -> Lanes {
        match operand {
            Operand::Register(number) => self.registers[number],
            Operand::Constant(bits) => [bits; LANES],
            Operand::Thread => from_fn(|lane| (self.index * LANES + lane) as u64),
            Operand::Block => [self.block as u64; LANES],
        }
    }

    /// To the step's first operands.
    fn write(&mut self, step: &Step<'_>, values: &[Lanes]) -> Result<(), Fault> {
        for (operand, value) in step.operands.iter().zip(values) {
            let &Operand::Register(number) = operand else {
                return Err("it writes no register".into());
            };
            self.registers[number] = *value;
        }
        Ok(())
    }

    /// Only what writes memory may have a guard.
    fn execute(
        &mut self,
        step: &Step<'_>,
        given: &[Lanes],
        active: [bool; LANES],
        memory: &mut Memory<'_>,
    ) -> Result<(), Fault> {
        let (warp, mut lanes) = (self.index, (0..LANES).filter(|&lane| active[lane]));
        let address = |at: usize, lane: usize| given[at][lane].wrapping_add(given[at + 1][lane]);
        let result: Lanes = match step.instruction {
            Instruction::Store(size) => {
                return lanes.try_for_each(|lane| {
                    let words = given[2..]
                        .iter()
                        .flat_map(|it| it[lane].to_le_bytes().into_iter().take(size));
                    memory.store(
                        (address(0, lane), step.is_shared),
                        &Vec::from_iter(words),
                        Threads::one(warp, lane),
                    )
                });
            }
            Instruction::Copy => {
                return lanes.try_for_each(|lane| {
                    memory.copy(
                        [0, 2].map(|at| address(at, lane)),
                        given[5][lane] as usize,
                        Threads::one(warp, lane),
                    )
                });
            }
            _ if step.guard.is_some() => return Err("the simulator takes no guard here".into()),
            Instruction::Barrier | Instruction::Branch => unreachable!("the caller runs those"),
            Instruction::WarpBarrier => {
                memory.warp_barrier();
                return Ok(());
            }
            Instruction::AwaitCopies => {
                memory.await_copies(warp);
                return Ok(());
            }
            Instruction::Load(size) => {
                let (count, mut words) = (given.len() - 2, [[0; LANES]; 4]);
                for lane in lanes {
                    let bytes = memory.load(
                        (address(count, lane), step.is_shared),
                        count * size,
                        Threads::one(warp, lane),
                    )?;
                    for (word, part) in words.iter_mut().zip(bytes.chunks(size)) {
                        word[lane] =
                            part.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
                    }
                }
                return self.write(step, &words[..count]);
            }
            Instruction::Matrices { transposed } => {
                // Each lane names a row, of which all get a part.
                let (mut rows, all) = ([[0; 16]; LANES], Threads { warp, lanes: u32::MAX });
                for lane in lanes {
                    rows[lane].copy_from_slice(memory.load((address(4, lane), true), 16, all)?);
                }
                return self.write(
                    step,
                    &from_fn::<_, 4, _>(|at| tensor::fragment(&rows[8 * at..], transposed)),
                );
            }
            Instruction::Multiply(factors) => {
                return self.write(step, &tensor::multiply(factors, &given[4..]));
            }
            Instruction::Parameter => given[1],
            Instruction::WideSum => {
                from_fn(|it| given[1][it].wrapping_mul(given[2][it]).wrapping_add(given[3][it]))
            }
            Instruction::Shuffle => from_fn(|it| given[1][it ^ given[2][it] as usize]),
            Instruction::Scalar(function) => {
                let [a, b, c] = [1, 2, 3].map(|at| &given[at.min(given.len() - 1)]);
                from_fn(|it| function(a[it] as u32, b[it] as u32, c[it] as u32).into())
            }
        };
        self.write(step, &[result])
    }
}
