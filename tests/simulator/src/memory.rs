//! A block's shared memory and the kernel's buffers, with what each access may be in conflict with.

use crate::{Buffer, Fault};

/// An address has its buffer's number above this many bits. Shared memory's is 0.
pub const OFFSET: u32 = 40;

/// Some lanes of a warp.
#[derive(Clone, Copy, Default)]
pub struct Threads {
    pub warp: usize,
    pub lanes: u32,
}

impl Threads {
    pub fn one(warp: usize, lane: usize) -> Threads {
        Threads { warp, lanes: 1 << lane }
    }
}

/// The latest accesses of one kind to a word.
#[derive(Clone, Copy, Default)]
struct Accesses {
    /// The block's barriers before them, and a bit for each warp that has made one since.
    phase: usize,
    warps: u32,
    /// Likewise the barriers of the last of those warps, and its lanes.
    turn: usize,
    lanes: u32,
}

#[derive(Clone, Copy, Default)]
struct Word {
    writes: Accesses,
    reads: Accesses,
    is_in_flight: bool,
}

#[derive(Clone, Copy)]
struct Clock {
    phase: usize,
    turn: usize,
}

impl Accesses {
    /// Whether another thread made one, with no barrier between it and now.
    fn race_with(&self, now: Clock, by: Threads) -> bool {
        self.phase == now.phase && self.warps & !(1 << by.warp) != 0
            || self.turn == now.turn && (self.lanes | by.lanes).count_ones() > 1
    }

    fn add(&mut self, Clock { phase, turn }: Clock, by: Threads) {
        let warps = 1 << by.warp | if self.phase == phase { self.warps } else { 0 };
        let lanes = by.lanes | if self.turn == turn { self.lanes } else { 0 };
        *self = Accesses { phase, warps, turn, lanes };
    }
}

pub struct Memory<'a> {
    buffers: Vec<Buffer<'a>>,
    /// For each byte of a buffer that is no input, whether the kernel has stored it.
    stored: Vec<Vec<bool>>,
    shared: Vec<u8>,
    words: Vec<Word>,
    /// The first word of each copy that has not been awaited.
    copies: Vec<(Threads, usize)>,
    now: Clock,
}

impl<'a> Memory<'a> {
    pub fn new(buffers: Vec<Buffer<'a>>) -> Memory<'a> {
        let flags = |buffer: &Buffer<'_>| match buffer {
            Buffer::Input(_) => Vec::new(),
            Buffer::Output(bytes) | Buffer::InPlace(bytes) => vec![false; bytes.len()],
        };
        let (stored, now) = (buffers.iter().map(flags).collect(), Clock { phase: 1, turn: 1 });
        Memory { buffers, stored, shared: Vec::new(), words: Vec::new(), copies: Vec::new(), now }
    }

    pub fn begin_block(&mut self, shared: usize) {
        (self.shared, self.words) = (vec![0; shared], vec![Word::default(); shared.div_ceil(4)]);
        self.copies.clear();
    }

    pub fn barrier(&mut self) {
        self.now.phase += 1;
    }

    /// Also marks the start of another warp's run.
    pub fn warp_barrier(&mut self) {
        self.now.turn += 1;
    }

    /// The index of the buffer, unless it is in shared memory, and the offset.
    fn place(
        &self,
        address: u64,
        len: usize,
        is_shared: bool,
    ) -> Result<(Option<usize>, usize), Fault> {
        let buffer = (address >> OFFSET).checked_sub(1).map(|it| it as usize);
        let (offset, size) = (
            address as usize % (1 << OFFSET),
            match buffer.map(|at| self.buffers.get(at)) {
                None if is_shared => self.shared.len(),
                Some(Some(Buffer::Input(bytes))) if !is_shared => bytes.len(),
                Some(Some(Buffer::Output(bytes) | Buffer::InPlace(bytes))) if !is_shared => {
                    bytes.len()
                }
                _ => 0,
            },
        );
        if offset + len > size {
            Err(format!("{len} bytes at {offset} are out of bounds, in {size}"))
        } else if !offset.is_multiple_of(len) {
            Err(format!("{len} bytes at {offset} are misaligned"))
        } else {
            Ok((buffer, offset))
        }
    }

    pub fn load(
        &mut self,
        (address, is_shared): (u64, bool),
        len: usize,
        by: Threads,
    ) -> Result<&[u8], Fault> {
        let (buffer, offset) = self.place(address, len, is_shared)?;
        let (range, unwritten) =
            (offset..offset + len, || Err("it reads memory that was never written".into()));
        let Some(at) = buffer else {
            for word in &mut self.words[offset / 4..range.end.div_ceil(4)] {
                if word.is_in_flight {
                    return Err("it reads a copy that was not awaited".into());
                } else if word.writes.warps == 0 {
                    return unwritten();
                } else if word.writes.race_with(self.now, by) {
                    return Err(
                        "a race: it reads what another thread wrote, with no barrier between"
                            .into(),
                    );
                }
                word.reads.add(self.now, by);
            }
            return Ok(&self.shared[range]);
        };
        match &self.buffers[at] {
            Buffer::Output(_) if self.stored[at][range.clone()].contains(&false) => unwritten(),
            Buffer::Input(bytes) => Ok(&bytes[range]),
            Buffer::Output(bytes) | Buffer::InPlace(bytes) => Ok(&bytes[range]),
        }
    }

    pub fn store(
        &mut self,
        (address, is_shared): (u64, bool),
        new: &[u8],
        by: Threads,
    ) -> Result<(), Fault> {
        let (buffer, offset) = self.place(address, new.len(), is_shared)?;
        let range = offset..offset + new.len();
        let Some(at) = buffer else {
            for word in &mut self.words[offset / 4..range.end.div_ceil(4)] {
                if word.is_in_flight
                    || [word.writes, word.reads].iter().any(|it| it.race_with(self.now, by))
                {
                    return Err(
                        "a race: it writes what another thread uses, with no barrier between"
                            .into(),
                    );
                }
                word.writes.add(self.now, by);
            }
            self.shared[range].copy_from_slice(new);
            return Ok(());
        };
        let (Buffer::Output(bytes) | Buffer::InPlace(bytes)) = &mut self.buffers[at] else {
            return Err("it writes an input".into());
        };
        if self.stored[at][range.clone()].contains(&true) && bytes[range.clone()] != *new {
            return Err("a race: it writes two values to one place in a buffer".into());
        }
        self.stored[at][range.clone()].fill(true);
        bytes[range].copy_from_slice(new);
        Ok(())
    }

    /// Starts to copy 16 bytes, or if there are none to `take`, to write zeros.
    pub fn copy(&mut self, [to, from]: [u64; 2], take: usize, by: Threads) -> Result<(), Fault> {
        let mut bytes = [0; 16];
        bytes[..take].copy_from_slice(&self.load((from, false), 16, by)?[..take]);
        self.store((to, true), &bytes, by)?;
        self.words[to as usize / 4..][..4].iter_mut().for_each(|it| it.is_in_flight = true);
        self.copies.push((by, to as usize / 4));
        Ok(())
    }

    /// A copy may land at any time until now.
    pub fn await_copies(&mut self, warp: usize) {
        for (by, first) in self.copies.extract_if(.., |it| it.0.warp == warp) {
            for word in &mut self.words[first..][..4] {
                word.is_in_flight = false;
                word.writes.add(self.now, by);
            }
        }
    }

    pub fn finish(self) -> Result<(), Fault> {
        let gap = |(buffer, stored): (&Buffer<'_>, &Vec<bool>)| {
            stored.iter().position(|it| !it).filter(|_| matches!(buffer, Buffer::Output(_)))
        };
        match self.buffers.iter().zip(&self.stored).find_map(gap) {
            Some(at) => Err(format!("byte {at} of an output was never written")),
            None => Ok(()),
        }
    }
}
