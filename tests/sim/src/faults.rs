//! What goes wrong.

use txferry_core::Position;

use crate::disk::SimDisk;
use crate::hazards::Hazard;
use crate::replica::server::Fuse;
use crate::world::{STEP, World};

impl World {
    pub fn inject_fault(&mut self) {
        match self.rng.u8(..14) {
            0 => {
                self.kill();
                self.hazards.meet(Hazard::Kill);
            }
            1 => {
                self.kill();
                let luck = self.rng.u64(..);
                self.platter().cut_power(luck);
                self.hazards.meet(Hazard::PowerCut);
            }
            2 => {
                let writes_left = self.rng.usize(..6);
                self.platter().fuse = Some(writes_left);
                self.hazards.meet(Hazard::DiskDeath);
            }
            3 | 4 => {
                let steps = self.rng.u32(..90);
                self.take_target_down(steps);
            }
            5..=8 => {
                let fuse = Fuse {
                    calls_left: self.rng.u32(..20),
                    loses_answer: self.rng.bool(),
                };
                self.server.borrow_mut().fuse = Some(fuse);
            }
            9 => self.crash_source(),
            // While the folder holds the only copy, losing it ends the run. So that is kept rare.
            10 | 11 if !self.needs_state_folder() || self.rng.u8(..16) == 0 => {
                self.lose_state_folder()
            }
            _ => self.lose_target_txn(),
        }
    }

    pub fn take_target_down(&mut self, steps: u32) {
        self.server.borrow_mut().disconnect_all();
        self.target_back_at = self.clock + STEP * steps;
        self.hazards.meet(Hazard::TargetOutage);
    }

    fn crash_source(&mut self) {
        self.source.confirmed = Position(self.rng.u64(..=self.source.confirmed.0));
        if let Some(process) = &mut self.process {
            process.capture.disconnect();
        }
        self.hazards.meet(Hazard::SourceCrash);
    }

    pub fn lose_state_folder(&mut self) {
        self.kill();
        self.disk = SimDisk::default();
        if self.needs_state_folder() {
            self.may_refuse = true;
        } else if self.took_over_with_prepare && self.source.has_prepared() {
            self.hazards.meet(Hazard::FolderLostAfterOutageWithPrepare);
        }
        self.hazards.meet(Hazard::StateFolderLost);
    }

    fn lose_target_txn(&mut self) {
        let mut server = self.server.borrow_mut();
        if let Some(txn) = self.rng.choice(server.open.keys().copied()) {
            server.open.remove(&txn);
            self.hazards.meet(Hazard::TargetTxnLost);
        }
    }
}
