//! Choosing tokens on an accelerator, so that their scores stay there.

use zmlc_runtime::{
    Arg, Array, Executable, LoadedArtifact, PlatformKind, Shape, Value, internal::runs_as, shape,
};

use crate::{Error, Result};

/// The entries that choose tokens, that change some scores before that, and that rule tokens out.
pub const SAMPLING_ENTRIES: [&str; 3] = ["sample", "penalize", "restrict"];
/// The largest top-k that the first takes.
pub const MOST_CANDIDATES: usize = 64;

/// How one row's token is chosen.
pub(crate) struct Draw {
    /// The temperature, top-k, top-p, min-p, and a random number from 0 to 1.
    pub settings: [f32; 5],
    /// Tokens, each with its bias, the factor of its repetition, and what is then taken from it.
    pub changes: Vec<(u32, [f32; 3])>,
    /// A bit for each token, if not all may come.
    pub allowed: Option<Vec<u32>>,
}

pub(crate) const GREEDY: [f32; 5] = [1.0, 1.0, 1.0, 0.0, 0.0];

pub(crate) struct Chooser {
    model: LoadedArtifact,
    /// Whether it has the entries that change scores.
    pub adjusts: bool,
}

impl Chooser {
    /// The CPU has no use for one, since its scores need no download.
    pub fn of(model: &LoadedArtifact) -> Option<Chooser> {
        let [samples, penalizes, restricts] =
            SAMPLING_ENTRIES.map(|it| model.artifact().entry(it).is_ok());
        (runs_as(model) != PlatformKind::Cpu && samples)
            .then(|| Chooser { model: model.clone(), adjusts: penalizes && restricts })
    }

    /// That of one of the entries for scores of this shape.
    fn program(&self, entry: usize, scores: &Shape) -> Result<Executable> {
        let mut buckets = self.model.artifact().entry(SAMPLING_ENTRIES[entry])?.buckets();
        let bucket = buckets
            .find(|it| it.signature().inputs().next().is_some_and(|it| it.shape.same_type(scores)));
        let reason = || format!("its entry `{}` does not take {scores}", SAMPLING_ENTRIES[entry]);
        Ok(self.model.bucket(bucket.ok_or_else(|| Error::WrongModel {
            expected: "a text generator",
            reason: reason(),
        })?)?)
    }

    /// Runs every program for these logits once.
    pub fn warm_up(&self, logits: &Value) -> Result<()> {
        let (changes, allowed) = (vec![(0, [0.0, 1.0, 0.0])], Some(vec![1]));
        let draws = self.adjusts.then_some((0, Draw { settings: GREEDY, changes, allowed }));
        Ok(self.launch(logits, draws.as_slice())?.buffer()?.wait()?)
    }

    /// Starts on a token for each row of `logits`, which is -1 if its scores allow none. Rows that are not among `draws` are greedy.
    pub fn launch(&self, logits: &Value, draws: &[(usize, Draw)]) -> Result<Value> {
        let scores = logits.buffer()?.shape();
        let (vocabulary, mut changed) = (scores.dim(-1)?, None);
        let rows = scores.len() / vocabulary;
        let mut run = |program: &Executable, more: Vec<Array>| -> Result<()> {
            let given = [Arg::from(changed.as_ref().unwrap_or(logits))]
                .into_iter()
                .chain(more.into_iter().map(Arg::from));
            changed = Some(program.launch(Vec::from_iter(given))?.detach()?);
            Ok(())
        };

        let changes = draws.iter().flat_map(|(row, draw)| {
            draw.changes
                .iter()
                .map(move |&(id, change)| ((row * vocabulary) as i32 + id as i32, change))
        });
        let changes = Vec::from_iter(changes);
        if !changes.is_empty() {
            let program = self.program(1, scores)?;
            let count = program.signature().inputs().nth(1).map_or(1, |it| it.shape.len().max(1));
            for part in changes.chunks(count) {
                let padded = part.iter().copied().chain(std::iter::repeat((i32::MAX, [0.0; 3])));
                let (places, changes): (Vec<_>, Vec<_>) = padded.take(count).unzip();
                run(
                    &program,
                    vec![
                        Array::new(shape![count; i32], &places)?,
                        Array::new(shape![count, 3; f32], changes.as_flattened())?,
                    ],
                )?;
            }
        }
        if draws.iter().any(|it| it.1.allowed.is_some()) {
            let words = vocabulary.div_ceil(32);
            let mut all = vec![u32::MAX; rows * words];
            for (row, draw) in draws {
                all[row * words..][..words]
                    .iter_mut()
                    .zip(draw.allowed.iter().flatten())
                    .for_each(|(word, bits)| *word = *bits);
            }
            run(&self.program(2, scores)?, vec![Array::new(shape![rows, words; u32], &all)?])?;
        }
        let mut settings = vec![GREEDY; rows];
        draws.iter().for_each(|(row, draw)| settings[*row] = draw.settings);
        run(
            &self.program(0, scores)?,
            vec![Array::new(shape![rows, GREEDY.len(); f32], settings.as_flattened())?],
        )?;
        Ok(changed.expect("it has run"))
    }
}
