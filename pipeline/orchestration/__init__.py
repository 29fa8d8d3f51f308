"""The steps that commands share: sessions, job scheduling, the sweep lifecycle, run lookup and results."""
