//! A bounded queue, and a thread that runs whatever has gathered in it together. Nothing waits for company.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
    thread::JoinHandle,
};

use prometheus::Histogram;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::failure::{Answer, Failure};

/// A model that can take several inputs at once.
pub(crate) trait Batch: Send + 'static {
    type Input: Send;
    type Output: Send;

    /// Whether `next` can run with `batch`, which is not empty.
    fn joins(&self, batch: &[Self::Input], next: &Self::Input) -> bool;

    /// An output for each input.
    fn run(&self, batch: &[Self::Input]) -> Answer<Vec<Self::Output>>;
}

type Job<B> = (<B as Batch>::Input, oneshot::Sender<Answer<<B as Batch>::Output>>);

pub(crate) struct Batcher<B: Batch> {
    pub places: Places,
    /// The thread ends once this is dropped.
    jobs: Option<mpsc::Sender<Job<B>>>,
    thread: Option<JoinHandle<()>>,
}

/// A request's right to queue one input at a time.
pub(crate) type Place = OwnedSemaphorePermit;

/// The requests that may run or wait for one model.
pub(crate) struct Places {
    free: Arc<Semaphore>,
    limit: usize,
}

impl Places {
    pub fn new(limit: usize) -> Places {
        Places { free: Arc::new(Semaphore::new(limit)), limit }
    }

    pub fn in_flight(&self) -> usize {
        self.limit - self.free.available_permits()
    }

    pub fn admit(&self) -> Answer<Place> {
        let full =
            |_| Failure::busy(format!("{} requests are running or waiting already", self.limit));
        self.free.clone().try_acquire_owned().map_err(full)
    }
}

impl<B: Batch> Batcher<B> {
    /// It runs up to `parallel` inputs together, and has `limit` places.
    pub fn start(model: B, [parallel, limit]: [usize; 2], sizes: Histogram) -> io::Result<Self> {
        let (jobs, arrivals) = mpsc::channel();
        let thread = std::thread::Builder::new().name("zmlc-batcher".into());
        let thread = thread.spawn(move || work(&model, &arrivals, parallel, &sizes))?;
        Ok(Batcher { places: Places::new(limit), jobs: Some(jobs), thread: Some(thread) })
    }

    /// Dropping the future withdraws the input, unless it has started.
    pub async fn run(&self, _: &Place, input: B::Input) -> Answer<B::Output> {
        let (answer, answered) = oneshot::channel();
        self.jobs.as_ref().map(|jobs| jobs.send((input, answer)));
        answered.await.map_err(|_| Failure::internal("the model has stopped"))?
    }
}

impl<B: Batch> Drop for Batcher<B> {
    fn drop(&mut self) {
        self.jobs = None;
        self.thread.take().map(JoinHandle::join);
    }
}

fn work<B: Batch>(
    model: &B,
    arrivals: &mpsc::Receiver<Job<B>>,
    parallel: usize,
    sizes: &Histogram,
) {
    let run = |batch: &[B::Input]| {
        catch_unwind(AssertUnwindSafe(|| model.run(batch)))
            .unwrap_or_else(|_| Err(Failure::internal("the model panicked")))
    };
    let mut waiting: Vec<Job<B>> = Vec::new();
    loop {
        if waiting.is_empty() {
            let Ok(job) = arrivals.recv() else { return };
            waiting.push(job);
        }
        let (mut inputs, mut answers) = (Vec::new(), Vec::new());
        let all = std::mem::take(&mut waiting).into_iter().chain(arrivals.try_iter());
        for (input, answer) in all.filter(|(_, answer)| !answer.is_closed()) {
            if inputs.is_empty() || inputs.len() < parallel && model.joins(&inputs, &input) {
                inputs.push(input);
                answers.push(answer);
            } else {
                waiting.push((input, answer));
            }
        }
        if inputs.is_empty() {
            continue;
        }
        sizes.observe(inputs.len() as f64);
        let outputs: Vec<Answer<B::Output>> = match run(&inputs) {
            Ok(outputs) => outputs.into_iter().map(Ok).collect(),
            Err(failure) if inputs.len() == 1 => vec![Err(failure)],
            // Only the input that is at fault fails.
            Err(_) => inputs.chunks(1).map(|alone| Ok(run(alone)?.remove(0))).collect(),
        };
        answers.into_iter().zip(outputs).for_each(|(answer, output)| drop(answer.send(output)));
    }
}

#[test]
fn a_bad_input_fails_alone_and_a_withdrawn_one_never_runs() {
    struct Halves;
    impl Batch for Halves {
        type Input = u32;
        type Output = (u32, usize);

        fn joins(&self, batch: &[u32], next: &u32) -> bool {
            batch[0] / 10 == next / 10
        }

        fn run(&self, batch: &[u32]) -> Answer<Vec<(u32, usize)>> {
            let half = |it: &u32| it.is_multiple_of(2).then_some((it / 2, batch.len()));
            batch.iter().map(half).collect::<Option<_>>().ok_or(Failure::invalid("odd"))
        }
    }
    let (jobs, arrivals) = mpsc::channel();
    let queue = |input| {
        let (answer, answered) = oneshot::channel();
        jobs.send((input, answer)).unwrap();
        answered
    };
    drop(queue(7));
    let answers = [2, 12, 4, 13, 6, 8].map(queue);
    drop(jobs);
    work(&Halves, &arrivals, 3, &crate::metrics::Metrics::new().batch("halves"));
    let got = answers.map(|mut it| it.try_recv().unwrap().ok());
    assert_eq!(got, [Some((1, 3)), Some((6, 1)), Some((2, 3)), None, Some((3, 3)), Some((4, 1))]);
}
