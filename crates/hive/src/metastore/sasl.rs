//! Thrift's SASL transport with the GSSAPI mechanism (RFC 4752), in each of Hadoop's three levels
//! of protection.
//!
//! The server must prove who it is too. Of the levels that it offers, the strongest is taken.

use rskrb5::crypto::KerberosEtype;
use rskrb5::keytab::EncryptionKey;
use rskrb5::spnego::{self, InitiatorContextOptions, Krb5MechToken, WrapToken};
use txferry_core::Result;

use super::kerberos::{refusal, ticket_for};
use super::socket::{Stream, read_frame, write_frame};
use crate::thrift::wire::fill;

/// The statuses that start the messages of a negotiation.
const START: u8 = 1;
const OK: u8 = 2;
const COMPLETE: u8 = 5;

const MUTUAL_REQUIRED: u32 = 0x2000_0000;
const HEADER_BYTES: usize = 16;

/// A level of protection. Its number is its bit in the server's offer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Protection {
    Authentication = 1,
    Integrity = 2,
    Privacy = 4,
}

/// Signs or encrypts the messages of one connection, and checks those that come back.
pub struct SaslSession {
    key: EncryptionKey,
    /// The flags of each token that is sent. They say whether the server chose the key.
    flags: u8,
    protection: Protection,
    /// The sequence numbers of the next messages.
    sent: u64,
    received: u64,
}

impl SaslSession {
    /// Logs in to the server that has this principal, and agrees on a level of protection.
    pub fn negotiate(stream: &mut dyn Stream, principal: &str, host: &str) -> Result<Self> {
        let mut session = Self::authenticate(stream, principal, host)?;
        session.protection = session.agree_on_protection(stream)?;
        Ok(session)
    }

    /// Sends a ticket, and checks the server's proof of who it is.
    fn authenticate(stream: &mut dyn Stream, principal: &str, host: &str) -> Result<Self> {
        let options = InitiatorContextOptions::new()
            .with_context_flags([
                spnego::CONTEXT_FLAG_MUTUAL,
                spnego::CONTEXT_FLAG_SEQUENCE,
                spnego::CONTEXT_FLAG_INTEG,
                spnego::CONTEXT_FLAG_CONF,
            ])
            .with_ap_option_bits(MUTUAL_REQUIRED);
        let ticket = ticket_for(principal, host)?;
        let context = spnego::init_sec_context(&ticket, options).map_err(refusal)?;
        write_frame(stream, &[START], b"GSSAPI")?;
        let request = context.krb5_token.encode().map_err(refusal)?;
        let token = Krb5MechToken::decode(&step(stream, OK, &request)?).map_err(refusal)?;
        let proof = token.ap_rep_bytes().unwrap_or_default();
        let answer = context.verify_ap_rep(proof).map_err(refusal)?;
        let (key, flags) = match &answer.subkey {
            Some(subkey) => (subkey.clone(), spnego::GSS_TOKEN_FLAG_ACCEPTOR_SUBKEY),
            None => (context.session_key.clone(), 0),
        };
        Ok(Self {
            key,
            flags,
            // The rest of the negotiation is signed, whichever level it ends with.
            protection: Protection::Integrity,
            sent: context.sequence_number.unwrap_or(0).into(),
            received: answer.sequence_number.unwrap_or(0).into(),
        })
    }

    fn agree_on_protection(&mut self, stream: &mut dyn Stream) -> Result<Protection> {
        let offer = self.unwrap(step(stream, OK, &[])?)?;
        let offered_bits = offer.first().copied().unwrap_or(0);
        let strongest_first = [
            Protection::Privacy,
            Protection::Integrity,
            Protection::Authentication,
        ];
        let chosen = strongest_first
            .into_iter()
            .find(|level| offered_bits & *level as u8 != 0)
            .ok_or_else(|| refusal("the server offers no protection"))?;
        // The last three bytes are the size of the largest wrapped message that may be sent here.
        let choice = match chosen {
            Protection::Authentication => [chosen as u8, 0, 0, 0],
            _ => [chosen as u8, 0xff, 0xff, 0xff],
        };
        step(stream, COMPLETE, &self.wrap(&choice)?)?;
        Ok(chosen)
    }

    /// Protects a message that is to be sent.
    pub fn wrap(&mut self, message: &[u8]) -> Result<Vec<u8>> {
        use spnego::{GSS_TOKEN_FLAG_SEALED, GSSAPI_INITIATOR_SEAL_USAGE as USAGE};
        let cipher = KerberosEtype::from_etype_id(self.key.etype)
            .ok_or_else(|| refusal("the key is of an unknown type"))?;
        let mut token = WrapToken::new(self.flags, self.sent).with_payload(message);
        match self.protection {
            Protection::Authentication => return Ok(message.to_vec()),
            Protection::Integrity => {
                token.ec = cipher.hmac_len() as u16;
                token.set_checksum(&self.key, USAGE).map_err(refusal)?;
            }
            Protection::Privacy => {
                let mut confounder = vec![0; cipher.confounder_len()];
                let random = rustls::crypto::aws_lc_rs::default_provider().secure_random;
                random
                    .fill(&mut confounder)
                    .map_err(|_| refusal("the system gives no random numbers"))?;
                token.flags |= GSS_TOKEN_FLAG_SEALED;
                token
                    .encrypt_payload_with_confounder(&self.key, USAGE, &confounder)
                    .map_err(refusal)?;
            }
        }
        self.sent += 1;
        token.encode().map_err(refusal)
    }

    /// Checks a frame that has been received, and returns the message in it.
    pub fn unwrap(&mut self, mut frame: Vec<u8>) -> Result<Vec<u8>> {
        use spnego::GSSAPI_ACCEPTOR_SEAL_USAGE as USAGE;
        if self.protection == Protection::Authentication {
            return Ok(frame);
        }
        // A sender may rotate what follows the header, and says there by how much.
        if frame.len() > HEADER_BYTES {
            let (header, body) = frame.split_at_mut(HEADER_BYTES);
            let rotation = usize::from(u16::from_be_bytes([header[6], header[7]]));
            body.rotate_left(rotation % body.len());
            header[6..8].fill(0);
        }
        let token = WrapToken::decode(&frame, true).map_err(refusal)?;
        if token.snd_seq_num != self.received
            || (self.protection == Protection::Privacy && !token.is_sealed())
        {
            return Err(refusal("a message is out of order, or not encrypted"));
        }
        self.received += 1;
        if token.is_sealed() {
            return token.decrypt_payload(&self.key, USAGE).map_err(refusal);
        }
        token.verify(&self.key, USAGE).map_err(refusal)?;
        Ok(token.payload.clone().unwrap_or_default())
    }
}

/// Sends one message of the negotiation, and returns the answer.
fn step(stream: &mut dyn Stream, status: u8, message: &[u8]) -> Result<Vec<u8>> {
    write_frame(stream, &[status], message)?;
    let mut answer_status = [0];
    fill(stream, &mut answer_status)?;
    let answer = read_frame(stream)?;
    if !matches!(answer_status, [OK | COMPLETE]) {
        let reason = String::from_utf8_lossy(&answer);
        return Err(refusal(format!("the server says {reason:?}")));
    }
    Ok(answer)
}
