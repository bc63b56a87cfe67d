use std::io;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use super::*;

/// The keys of Kafka's requests.
pub mod api {
    pub const PRODUCE: i16 = 0;
    pub const OFFSET_COMMIT: i16 = 8;
    pub const FIND_COORDINATOR: i16 = 10;
    pub const ADD_PARTITIONS_TO_TXN: i16 = 24;
    pub const ADD_OFFSETS_TO_TXN: i16 = 25;
    pub const END_TXN: i16 = 26;
    pub const TXN_OFFSET_COMMIT: i16 = 28;
}

/// What befalls a request, and those behind it on its connection.
#[derive(Clone)]
pub enum Fate {
    Passes,
    Delayed(Duration),
    /// It is passed on once the gate opens.
    Held(Gate),
    /// It is passed on, and the connection goes silent.
    AnswerLost,
    /// The connection is closed instead.
    Cut,
}

type Script = Arc<Mutex<Box<dyn FnMut(i16) -> Fate + Send>>>;

/// Stands before a broker.
pub struct Proxy {
    pub address: String,
    script: Script,
    task: JoinHandle<()>,
}

impl Proxy {
    pub fn start(broker: &OwnCluster) -> Self {
        let (address, target) = (format!("127.0.0.1:{}", broker.port + 19), broker.port + 2);
        let listener = RUNTIME.block_on(TcpListener::bind(&address)).unwrap();
        let script: Script = Arc::new(Mutex::new(Box::new(|_| Fate::Passes)));
        let shared = script.clone();
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, target, shared.clone()));
            }
        });
        Self { address, script, task }
    }

    /// The script gets each request's key.
    pub fn follow(&self, script: impl FnMut(i16) -> Fate + Send + 'static) {
        *self.script.lock().unwrap() = Box::new(script);
    }

    /// The next request with this key meets this fate, and then the gate that this returns opens.
    pub fn next(&self, key: i16, fate: Fate) -> Gate {
        let (met, mut fate) = (Gate::default(), Some(fate));
        let gate = met.clone();
        self.follow(move |other| fate.take_if(|_| other == key).inspect(|_| gate.open()).unwrap_or(Fate::Passes));
        met
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn relay(mut client: TcpStream, target: u16, script: Script) -> io::Result<()> {
    let mut broker = TcpStream::connect(("127.0.0.1", target)).await?;
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_broker, mut to_broker)) = (client.split(), broker.split());
    let requests = async {
        loop {
            let length = from_client.read_u32().await?;
            let mut request = vec![0; length as usize];
            from_client.read_exact(&mut request).await?;
            let fate = script.lock().unwrap()(i16::from_be_bytes([request[0], request[1]]));
            match &fate {
                Fate::Delayed(delay) => tokio::time::sleep(*delay).await,
                Fate::Held(gate) => gate.opened().await,
                Fate::Cut => return Err(io::Error::other("cut")),
                Fate::Passes | Fate::AnswerLost => {}
            }
            to_broker.write_all(&[&length.to_be_bytes(), &request[..]].concat()).await?;
            if let Fate::AnswerLost = fate {
                return Ok(());
            }
        }
    };
    tokio::select! {
        ended = requests => ended?,
        ended = tokio::io::copy(&mut from_broker, &mut to_client) => return ended.map(drop),
    }
    tokio::io::copy(&mut from_client, &mut tokio::io::sink()).await.map(drop)
}
