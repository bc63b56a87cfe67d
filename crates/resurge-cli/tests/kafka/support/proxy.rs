use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use super::*;

const OFFSET_COMMIT: [u8; 2] = 8_i16.to_be_bytes();

/// Stands before a broker, and holds every third commit back for a while.
pub struct Proxy {
    pub address: String,
    commits: Arc<AtomicUsize>,
    task: JoinHandle<()>,
}

impl Proxy {
    pub fn start(broker: &OwnCluster, delay: Duration) -> Self {
        let (address, target) = (format!("127.0.0.1:{}", broker.port + 19), broker.port + 2);
        let listener = RUNTIME.block_on(TcpListener::bind(&address)).unwrap();
        let commits = Arc::new(AtomicUsize::new(0));
        let counter = commits.clone();
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, target, delay, counter.clone()));
            }
        });
        Self { address, commits, task }
    }

    pub fn delayed(&self) -> usize {
        self.commits.load(Ordering::Relaxed) / 3
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn relay(mut client: TcpStream, target: u16, delay: Duration, commits: Arc<AtomicUsize>) -> io::Result<()> {
    let mut broker = TcpStream::connect(("127.0.0.1", target)).await?;
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_broker, mut to_broker)) = (client.split(), broker.split());
    let requests = async {
        while let Ok(length) = from_client.read_u32().await {
            let mut request = vec![0; length as usize];
            from_client.read_exact(&mut request).await?;
            if request.starts_with(&OFFSET_COMMIT) && commits.fetch_add(1, Ordering::Relaxed) % 3 == 2 {
                tokio::time::sleep(delay).await;
            }
            to_broker.write_all(&[&length.to_be_bytes(), &request[..]].concat()).await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = requests => ended,
        ended = tokio::io::copy(&mut from_broker, &mut to_client) => ended.map(drop),
    }
}
