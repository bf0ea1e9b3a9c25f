//! Joins the ranks that `mpirun` started. One thread makes every MPI call, so sums go on while the others compute.

use super::ranks::Ranks;
use crate::Result;

/// What the launchers of Open MPI, MPICH and Slurm's MPI plug-ins set to the number of ranks.
fn launched() -> usize {
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
        .iter()
        .find_map(|name| std::env::var(name).ok()?.parse().ok())
        .unwrap_or(1)
}

/// Runs `work` as this process's rank. MPI is shut down only if that ends well on purpose: a rank that
/// leaves without doing so makes the launcher end the others, where they would otherwise wait for ever.
pub(crate) async fn with_ranks(work: impl AsyncFnOnce(Ranks) -> Result<()>) -> Result<()> {
    if launched() <= 1 {
        return work(Ranks::default()).await;
    }
    #[cfg(not(feature = "mpi"))]
    return Err(crate::error::error!(
        Usage,
        "this is one of {} ranks, but this build has no MPI, so each would train its own copy; build with --features mpi",
        launched()
    ));
    #[cfg(feature = "mpi")]
    {
        let world = std::sync::Arc::new(world::World::join()?);
        let result = work(Ranks(Some(world.clone()))).await;
        if result.as_ref().err().is_none_or(|error| error.kind() == crate::ErrorKind::Interrupted) {
            world.leave();
        }
        result
    }
}

#[cfg(feature = "mpi")]
mod world {
    use crate::Result;
    use crate::error::error;
    use crate::train::ranks::Peers;
    use mpi::collective::SystemOperation;
    use mpi::topology::SimpleCommunicator;
    use mpi::traits::{Communicator, CommunicatorCollectives};
    use std::sync::mpsc::{Receiver, Sender, channel};
    use std::sync::{Mutex, PoisonError};
    use std::time::Duration;

    /// Values in one message. A bucket goes in several, through one buffer of this size.
    const MESSAGE: usize = 4 << 20;

    enum Message {
        Sum(Vec<f32>),
        Texts(Vec<String>),
        Joined(usize, usize),
        Leave,
    }

    pub struct World {
        rank: usize,
        count: usize,
        requests: Sender<Message>,
        answers: Mutex<Receiver<Message>>,
    }

    fn failed() -> crate::Error {
        error!(Device, "MPI has failed; resume the run from its last checkpoint")
    }

    fn sum(world: &SimpleCommunicator, values: &mut [f32], scratch: &mut [f32]) {
        for values in values.chunks_mut(MESSAGE) {
            let sums = &mut scratch[..values.len()];
            mpi::request::scope(|scope| {
                // MPI's own wait spins, which would take a core from the backward pass.
                let mut request = world.immediate_all_reduce_into(scope, &*values, &mut *sums, SystemOperation::sum());
                while let Err(unfinished) = request.test() {
                    request = unfinished;
                    std::thread::sleep(Duration::from_micros(50));
                }
            });
            values.copy_from_slice(sums);
        }
    }

    fn gather(world: &SimpleCommunicator, text: &str) -> Vec<String> {
        let mut longest = 0u64;
        world.all_reduce_into(&(text.len() as u64 + 1), &mut longest, SystemOperation::max());
        let (mut ours, mut all) = (text.as_bytes().to_vec(), vec![0u8; longest as usize * world.size() as usize]);
        ours.resize(longest as usize, b' ');
        world.all_gather_into(&ours[..], &mut all[..]);
        all.chunks(ours.len()).map(|text| String::from_utf8_lossy(text).into_owned()).collect()
    }

    fn serve(requests: Receiver<Message>, answers: Sender<Message>) {
        let Some((universe, _)) = mpi::initialize_with_threading(mpi::Threading::Funneled) else { return };
        let (world, mut scratch) = (universe.world(), vec![0.0; MESSAGE]);
        let _ = answers.send(Message::Joined(world.rank() as usize, world.size() as usize));
        for request in requests {
            let _ = answers.send(match request {
                Message::Sum(mut values) => {
                    sum(&world, &mut values, &mut scratch);
                    Message::Sum(values)
                }
                Message::Texts(ours) => Message::Texts(gather(&world, &ours.concat())),
                Message::Joined(..) | Message::Leave => return drop(universe),
            });
        }
        std::mem::forget(universe);
    }

    impl World {
        pub fn join() -> Result<Self> {
            let ((requests, their_requests), (their_answers, answers)) = (channel(), channel());
            std::thread::Builder::new()
                .name("mpi".into())
                .spawn(|| serve(their_requests, their_answers))
                .map_err(|_| failed())?;
            let Ok(Message::Joined(rank, count)) = answers.recv() else { return Err(failed()) };
            let launched = super::launched();
            crate::error::ensure!(
                count == launched,
                Usage,
                "{launched} processes were launched, but MPI sees {count}; use the mpirun of the MPI that this was built with"
            );
            Ok(Self { rank, count, requests, answers: Mutex::new(answers) })
        }

        fn answer(&self) -> Option<Message> {
            self.answers.lock().unwrap_or_else(PoisonError::into_inner).recv().ok()
        }

        /// Waits for the other ranks to leave too.
        pub fn leave(&self) {
            let _ = self.requests.send(Message::Leave);
            while self.answer().is_some() {}
        }
    }

    impl Peers for World {
        fn rank(&self) -> usize {
            self.rank
        }

        fn count(&self) -> usize {
            self.count
        }

        fn gather(&self, text: String) -> Result<Vec<String>> {
            self.requests.send(Message::Texts(vec![text])).map_err(|_| failed())?;
            if let Some(Message::Texts(all)) = self.answer() { Ok(all) } else { Err(failed()) }
        }

        fn start_sum(&self, values: Vec<f32>) -> Result<()> {
            self.requests.send(Message::Sum(values)).map_err(|_| failed())
        }

        fn finish_sum(&self) -> Result<Vec<f32>> {
            if let Some(Message::Sum(sums)) = self.answer() { Ok(sums) } else { Err(failed()) }
        }
    }
}
