//! A KRaft cluster on loopback. Its state is in its directory, so any process can find it and stop it.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::java;
use crate::process::{output, signal, wait_until};

/// The SCRAM user of a secure cluster, who may do anything.
pub const USER: &str = "admin";
/// The password of [`USER`], and of `guest`, who may do nothing until given permissions.
pub const PASSWORD: &str = "testbed-password";

const CLUSTER_ID: &str = "cmVzdXJnZS10ZXN0YmVkMA";
const START_LIMIT: Duration = Duration::from_secs(120);

/// What kind of cluster to start.
#[derive(Clone, Debug)]
pub struct Options {
    /// How many brokers, each a controller too.
    pub nodes: u16,
    /// The first broker's port. Each broker takes three: plain, controller and secure.
    pub port: u16,
    /// Whether to add a listener with TLS and SCRAM-SHA-256, and check permissions.
    pub secure: bool,
    /// Whether the JVM optimises fully, which starts slower and runs faster.
    pub optimized: bool,
    /// Whether it has a process group of its own, and so outlives a Ctrl-C.
    pub detached: bool,
    /// Where a proxy listens. A single plain broker then serves it on its third port, and sends those clients back to it.
    pub proxy_port: Option<u16>,
    /// More lines for each broker's properties.
    pub properties: &'static str,
}

impl Options {
    /// One plain broker on `port`.
    pub fn single(port: u16) -> Self {
        Self { nodes: 1, port, secure: false, optimized: false, detached: false, proxy_port: None, properties: "" }
    }
}

/// A cluster that was started. It keeps running until [`Cluster::stop`].
#[derive(Clone, Debug)]
pub struct Cluster {
    dir: PathBuf,
    ports: Vec<u16>,
}

impl Cluster {
    /// Starts an empty cluster in `dir`, replacing any that is there, and waits until it serves.
    pub fn start(dir: &Path, options: &Options) -> Result<Self> {
        if let Ok(earlier) = Self::find(dir) {
            earlier.stop();
        }
        let cluster =
            Self { dir: dir.to_owned(), ports: (0..options.nodes).map(|node| options.port + 3 * node).collect() };
        for port in options.port..options.port + 3 * options.nodes {
            TcpListener::bind(("127.0.0.1", port))
                .with_context(|| format!("port {port} is taken: stop what uses it"))?;
        }
        fs::remove_dir_all(dir).ok();
        fs::create_dir_all(dir)?;
        fs::write(dir.join("ports"), cluster.ports.iter().map(|port| format!("{port}\n")).collect::<String>())?;
        let launch = || {
            if options.secure {
                cluster.create_certificate()?;
            }
            cluster.nodes().try_for_each(|node| cluster.format(node, options))?;
            // The nodes are also the controller quorum, so none is up before most are.
            cluster.nodes().try_for_each(|node| cluster.launch(node, options.detached))?;
            cluster.nodes().try_for_each(|node| cluster.wait_for(node))
        };
        launch().inspect_err(|_| cluster.kill_all())?;
        Ok(cluster)
    }

    /// The cluster that was started in `dir`.
    pub fn find(dir: &Path) -> Result<Self> {
        let ports = fs::read_to_string(dir.join("ports")).context("no Kafka was started there")?;
        Ok(Self { dir: dir.to_owned(), ports: ports.lines().map(str::parse).collect::<Result<_, _>>()? })
    }

    /// The nodes, numbered from 0.
    pub fn nodes(&self) -> std::ops::Range<usize> {
        0..self.ports.len()
    }

    /// The plain listeners, as a bootstrap list.
    pub fn brokers(&self) -> String {
        self.listeners(0)
    }

    /// The listeners with TLS and SCRAM, as a bootstrap list.
    pub fn secure_brokers(&self) -> String {
        self.listeners(2)
    }

    fn listeners(&self, shift: u16) -> String {
        self.ports.iter().map(|port| format!("127.0.0.1:{}", port + shift)).collect::<Vec<_>>().join(",")
    }

    /// The PEM certificate that a secure cluster's clients must trust.
    pub fn certificate(&self) -> PathBuf {
        self.dir.join("ca.pem")
    }

    /// Kills every node and deletes the data.
    pub fn stop(&self) {
        self.kill_all();
        fs::remove_dir_all(&self.dir).ok();
    }

    fn kill_all(&self) {
        self.nodes().for_each(|node| self.end(node, "KILL"));
    }

    /// Ends a node with the signal `KILL` or `TERM`, and waits until it is gone.
    pub fn end(&self, node: usize, signal_name: &str) {
        if let Some(pid) = self.pid(node) {
            signal(pid, signal_name);
            wait_until(START_LIMIT, || {
                self.pid(node).is_none() && TcpListener::bind(("127.0.0.1", self.ports[node])).is_ok()
            });
        }
    }

    /// Starts a node that was ended, and waits until it serves.
    pub fn restart(&self, node: usize) -> Result<()> {
        self.launch(node, false)?;
        self.wait_for(node)
    }

    /// The node's process, if it still runs. A process id that was reused since doesn't count.
    fn pid(&self, node: usize) -> Option<u32> {
        let pid = fs::read_to_string(self.file(node, "pid")).ok()?;
        let arguments = output(Command::new("ps").args(["-ww", "-o", "args=", "-p", &pid])).ok()?;
        arguments.contains(&*self.file(node, "properties").to_string_lossy()).then(|| pid.parse().ok())?
    }

    fn file(&self, node: usize, extension: &str) -> PathBuf {
        self.dir.join(format!("node-{node}.{extension}"))
    }

    fn create_certificate(&self) -> Result<()> {
        let keytool = |arguments: &[&str]| {
            let mut keytool = Command::new("keytool");
            keytool.args(arguments).args(["-alias", "broker", "-storepass", PASSWORD, "-keystore"]);
            output(keytool.arg(self.dir.join("broker.p12")))
        };
        let names = "SAN=dns:localhost,ip:127.0.0.1";
        keytool(&["-genkeypair", "-keyalg", "EC", "-validity", "3650", "-dname", "CN=localhost", "-ext", names])?;
        Ok(fs::write(self.certificate(), keytool(&["-exportcert", "-rfc"])?)?)
    }

    fn format(&self, node: usize, options: &Options) -> Result<()> {
        fs::write(self.file(node, "properties"), self.properties(node, options))?;
        let compilers = if options.optimized { "-XX:TieredStopAtLevel=4" } else { "-XX:TieredStopAtLevel=1" };
        fs::write(self.file(node, "options"), format!("-Xms256m -Xmx768m {compilers}\n"))?;
        let mut java = java::kafka()?;
        java.args(["-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format", "-t", CLUSTER_ID, "-c"]);
        java.arg(self.file(node, "properties"));
        for user in [USER, "guest"].into_iter().filter(|_| options.secure) {
            java.args(["--add-scram", &format!("SCRAM-SHA-256=[name={user},password={PASSWORD}]")]);
        }
        output(&mut java).map(drop)
    }

    fn properties(&self, node: usize, options: &Options) -> String {
        let port = self.ports[node];
        let voters = self.nodes().map(|voter| format!("{voter}@127.0.0.1:{}", self.ports[voter] + 1));
        let (replicas, in_sync) = if self.ports.len() >= 3 { (3, 2) } else { (1, 1) };
        let secure = if options.secure { format!(",SASL_SSL://127.0.0.1:{}", port + 2) } else { String::new() };
        let mut lines = vec![
            include_str!("../server.properties").to_owned(),
            format!("node.id={node}"),
            format!("controller.quorum.voters={}", voters.collect::<Vec<_>>().join(",")),
            format!("log.dirs={}", self.file(node, "data").display()),
            format!("default.replication.factor={replicas}"),
            format!("offsets.topic.replication.factor={replicas}"),
            format!("transaction.state.log.replication.factor={replicas}"),
            format!("share.coordinator.state.topic.replication.factor={replicas}"),
            format!("min.insync.replicas={in_sync}"),
            format!("transaction.state.log.min.isr={in_sync}"),
            format!("share.coordinator.state.topic.min.isr={in_sync}"),
        ];
        let (own, controller) = (format!("127.0.0.1:{port}"), format!("CONTROLLER://127.0.0.1:{}", port + 1));
        lines.extend(match options.proxy_port {
            None => [
                format!("listeners=PLAINTEXT://{own},{controller}{secure}"),
                format!("advertised.listeners=PLAINTEXT://{own}{secure}"),
            ],
            // The secure port is free to serve as the proxy's target.
            Some(proxy) => [
                format!("listeners=PLAINTEXT://{own},{controller},PROXIED://127.0.0.1:{}", port + 2),
                format!("advertised.listeners=PLAINTEXT://{own},PROXIED://127.0.0.1:{proxy}"),
            ],
        });
        if options.secure {
            lines.extend([
                include_str!("../secure.properties").to_owned(),
                format!("super.users=User:ANONYMOUS;User:{USER}"),
                format!("ssl.keystore.location={}", self.dir.join("broker.p12").display()),
                format!("ssl.keystore.password={PASSWORD}"),
            ]);
        }
        lines.push(options.properties.to_owned());
        lines.join("\n")
    }

    fn launch(&self, node: usize, detached: bool) -> Result<()> {
        let log = File::create(self.file(node, "log"))?;
        let mut java = java::kafka()?;
        java.arg(format!("@{}", self.file(node, "options").display()));
        java.arg("kafka.Kafka").arg(self.file(node, "properties"));
        if detached {
            java.process_group(0);
        }
        let mut child = java.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
        fs::write(self.file(node, "pid"), child.id().to_string())?;
        std::thread::spawn(move || child.wait());
        Ok(())
    }

    fn wait_for(&self, node: usize) -> Result<()> {
        let path = self.file(node, "log");
        let has_started = || fs::read_to_string(&path).is_ok_and(|log| log.contains("Kafka Server started"));
        let mut polls = 0;
        let has_ended = wait_until(START_LIMIT, || {
            polls += 1;
            has_started() || (polls % 50 == 0 && self.pid(node).is_none())
        });
        ensure!(has_ended, "Kafka has not started after {START_LIMIT:?}; see {}", path.display());
        if !has_started() {
            bail!("Kafka ended while starting:\n{}", fs::read_to_string(&path)?);
        }
        Ok(())
    }
}
